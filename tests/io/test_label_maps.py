"""Selected labels, named segments and shapes as masks."""

import nibabel as nib
import nrrd
import numpy as np
import pytest
from helpers import save_nifti
from image_files import LPS, make_affine, make_unique_values
from napari.components import ViewerModel
from napari.layers import Layer, Shapes

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.viewer.reader import read_layers as read

SEG = (make_unique_values(seed=9) % 5).astype("u1")
RIB = make_unique_values(seed=8) % 3 == 0


@pytest.fixture
def scan(tmp_path):
    save_nifti(tmp_path / "t1.nii", make_unique_values(), make_affine())
    return mr.load(tmp_path / "t1.nii")


@pytest.fixture
def slicer(tmp_path):
    """Two layers, cropped by a slice, as Slicer saves them."""
    lps = (LPS @ make_affine())[:3].T
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([[np.nan] * 3, lps[:3]]),
        "space origin": lps[3] + lps[2],
        "kinds": ["list", "domain", "domain", "domain"],
    }
    rows = [("core", 0, 1), ("Liver, left", 0, 4), ("rib", 1, 1)]
    for i, row in enumerate(rows):
        keys = (f"Segment{i}_{key}" for key in ("Name", "Layer", "LabelValue"))
        header |= dict(zip(keys, map(str, row), strict=True))
    path = tmp_path / "drawn.seg.nrrd"
    nrrd.write(str(path), np.stack([SEG, RIB])[..., 1:].astype("u1"), header)
    return path


def compute_mask(volume, mask, labels=None):
    """Return the clustered voxels as an (x, y, z) mask."""
    result = mr.cluster(volume, mr.KMeans(n_clusters=2), mask=mask, mask_labels=labels)
    return np.asarray(result.labels).T > 0


def read_layers(path):
    return [Layer.create(*data) for data in read(str(path))]


@pytest.mark.parametrize("dtype", ["u1", "f4", "scaled"])
@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_labels_are_selected_in_any_dtype(tmp_path, scan, dtype, suffix):
    image = nib.Nifti1Image(SEG.astype(float), make_affine())
    image.set_data_dtype("i2" if dtype == "scaled" else dtype)
    nib.save(image, path := tmp_path / f"seg{suffix}")
    (layer,) = read_layers(path)
    assert type(layer).__name__ == "Labels"
    np.testing.assert_array_equal(layer.data, SEG.T)
    for mask in (path, layer, SEG.T):
        np.testing.assert_array_equal(
            compute_mask(scan, mask, [1, 4]), np.isin(SEG, [1, 4])
        )
    np.testing.assert_array_equal(compute_mask(scan, path, 2), SEG == 2)
    np.testing.assert_array_equal(compute_mask(scan, path), SEG > 0)


@pytest.mark.parametrize(
    ("values", "kind"), [(0.5 * RIB, "Labels"), (make_unique_values() / 960, "Image")]
)
def test_one_value_is_a_mask_and_probabilities_are_not(tmp_path, values, kind):
    save_nifti(tmp_path / "mask.nii", values.astype("f4"), make_affine())
    assert type(read_layers(tmp_path / "mask.nii")[0]).__name__ == kind


@pytest.mark.parametrize(
    ("names", "expected"),
    [("rib", RIB), (["core", "rib"], RIB | (SEG == 1)), ("liver left", SEG == 4)],
)
def test_segments_are_selected_by_name(scan, slicer, names, expected):
    expected = expected & (np.arange(8) > 0)
    for mask in (slicer, read_layers(slicer)[0]):
        np.testing.assert_array_equal(compute_mask(scan, mask, names), expected)


@pytest.mark.parametrize(
    ("mask", "labels", "cause"),
    [
        ("slicer", None, "choose by name among 'core', 'Liver, left', 'rib'"),
        ("slicer", [1], "choose by name"),
        ("slicer", "lung", "no segment 'lung', only 'core'"),
        ("array", "core", "no named segments"),
        ("array", [7, 9], "no voxel of the labels 7, 9"),
        ("array", [1.5], "whole numbers"),
        ("array", [], "is empty"),
        ("auto", [1], "but the mask is 'auto'"),
    ],
)
def test_invalid_label_selection_is_refused(scan, slicer, mask, labels, cause):
    with pytest.raises(InputError, match=cause):
        compute_mask(scan, {"slicer": slicer, "array": SEG.T}.get(mask, mask), labels)


def test_label_selection_reaches_scripts_saved_results_and_apply(
    tmp_path, scan, slicer
):
    result = mr.cluster(scan, "kmeans", mask=slicer, mask_labels=["rib"])
    assert "inside the segment 'rib' of the mask 'drawn.seg.nrrd'" in result.notes[0]
    result.save(tmp_path / "out")
    names = {}
    exec(mr.load_result(tmp_path / "out").script(), names)
    np.testing.assert_array_equal(names["result"].labels, result.labels)
    applied = mr.apply(result, scan, mask=SEG.T, mask_labels=np.array([2, 3]))
    np.testing.assert_array_equal(applied.labels > 0, np.isin(SEG.T, [2, 3]))
    assert "mask_labels=[2, 3]" in applied.script()
    for mask, expected in ((slicer, result.labels > 0), (RIB.T, RIB.T)):
        reapplied = mr.apply(result, scan, mask=mask)
        np.testing.assert_array_equal(reapplied.labels > 0, expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_shapes_apply_to_their_slice_in_any_plane(scan, axis):
    viewer = ViewerModel()
    image = viewer.add_layer(read_layers(scan.files[0])[0])
    corners = np.array([[0.6, 1.6], [0.6, 5.4], [4.4, 5.4], [4.4, 1.6]])
    triangle = np.array([[-2.5, -2.5], [-2.5, 6], [6, -2.5]])
    vertices = [np.insert(corners, axis, 2.2, 1), np.insert(triangle, axis, 5, 1)]
    world = [[image.data_to_world(point) for point in each] for each in vertices]
    shapes = viewer.add_shapes(world, shape_type=["rectangle", "polygon"])
    expected = np.zeros(scan.shape, bool)
    planes = np.moveaxis(expected, axis, 0)
    planes[2, 1:5, 2:6] = True
    planes[5] = np.indices(planes.shape[1:]).sum(0) <= 3
    for volume in (scan, mr.from_layers(image)):
        np.testing.assert_array_equal(compute_mask(volume, shapes).T, expected)


def test_2d_ellipse_applies_to_all_slices_and_lines_are_ignored():
    volume = make_unique_values((3, 30, 40))
    shapes = Shapes([[[14, 20], [9.3, 15.3]]], shape_type="ellipse", name="ROI")
    shapes.add_lines([[0, 0], [20, 30]])
    result = mr.cluster(volume, "kmeans", mask=shapes)
    y, x = np.indices((30, 40))
    expected = np.hypot((y - 14) / 9.3, (x - 20) / 15.3) <= 1
    np.testing.assert_array_equal(result.labels > 0, [expected] * 3)
    assert "lines and paths in 'ROI'" in result.notes[-1]
    assert "mask=viewer.layers['ROI']" in result.script()
    with pytest.raises(InputError, match="holds no polygon"):
        mr.cluster(volume, "kmeans", mask=Shapes())
