"""Export selected labels, and NIfTI; read them with nibabel, ITK and highdicom."""

import highdicom as hd
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import save_nifti
from image_files import make_affine, make_unique_values, read_with_itk, save_dicom

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError

# Three separate intensity ranges, which k-means numbers in ascending order.
LABELS_XYZ = np.random.default_rng(0).integers(1, 4, make_unique_values().shape)
VALUES_XYZ = (100 * LABELS_XYZ).astype(make_unique_values().dtype)
SELECTED_XYZ = np.where(LABELS_XYZ == 2, 0, LABELS_XYZ)


def cluster_file(path):
    return mr.cluster(mr.load(path), mr.KMeans(n_clusters=3), mask="none")


@pytest.fixture(params=[(15, -8, 5), (90, 0, 90), (0, 180, 0)], ids=str)
def result(request, tmp_path):
    save_nifti(tmp_path / "t1.nii", VALUES_XYZ, make_affine(request.param))
    return cluster_file(tmp_path / "t1.nii")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("labels", [None, [3, 1]])
def test_nifti_has_grid_and_orientation_of_scan(result, tmp_path, name, labels):
    image = nib.load(result.export(tmp_path / name, labels=labels))
    np.testing.assert_array_equal(image.dataobj, SELECTED_XYZ if labels else LABELS_XYZ)
    np.testing.assert_array_equal(image.affine, nib.load(tmp_path / "t1.nii").affine)
    assert image.get_data_dtype() == np.uint8


def test_seg_nrrd_has_only_selected_segments(result, tmp_path):
    path = result.export(tmp_path / "a.seg.nrrd", labels=[1, 3])
    np.testing.assert_array_equal(read_with_itk(path)[0], SELECTED_XYZ)
    image = sitk.ReadImage(path)
    keys = [key for key in image.GetMetaDataKeys() if key.endswith("_LabelValue")]
    assert [image.GetMetaData(key) for key in keys] == ["1", "3"]


def test_dicom_seg_has_only_selected_segments(tmp_path):
    save_dicom(tmp_path / "in", VALUES_XYZ, make_affine())
    result = cluster_file(tmp_path / "in").rename(2, "Core")
    segmentation = hd.seg.segread(result.export(tmp_path / "a.dcm", labels=[2]))
    assert [s.SegmentLabel for s in segmentation.SegmentSequence] == ["Core"]
    assert segmentation.pixel_array.sum() == (LABELS_XYZ == 2).sum()


def test_invalid_export_writes_no_file(result, tmp_path):
    for labels in ([], [0], [1, 9]):
        with pytest.raises(InputError, match="classes 1, 2, 3"):
            result.export(tmp_path / "a.nii", labels=labels)
    with pytest.raises(InputError, match="is an input"):
        result.export(tmp_path / "t1.nii", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["t1.nii"]


def test_command_exports_selected_labels(result, mrclust, tmp_path):
    arguments = "export", result.save(tmp_path / "out"), tmp_path / "a.nii.gz"
    for text in ("1,x", "9", ""):
        assert mrclust(*arguments, "--labels", text).code == 1
    assert mrclust(*arguments, "--labels", "1,3").code == 0
    np.testing.assert_array_equal(nib.load(tmp_path / "a.nii.gz").dataobj, SELECTED_XYZ)
