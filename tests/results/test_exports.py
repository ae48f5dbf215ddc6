"""Read exported segmentations back with SimpleITK and highdicom."""

import gzip
from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import save_nifti
from image_files import (
    LPS,
    assert_voxels_match,
    make_affine,
    make_unique_values,
    read_with_itk,
    save_dicom,
)
from pydicom import dcmread

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError

NAMES = {1: "Tête: =1+1", 3: 'it\'s "core"', 4: "頭"}
COLORS = {1: (255, 0, 0), 3: (18, 52, 86), 4: (250, 240, 10)}
ROTATIONS = [(15, -8, 5), (90, 0, 90), (0, 180, 0)]


def make_named_result(*paths, **options):
    """Cluster `paths` into classes 1, 3 and 4 with `NAMES` and `COLORS`."""
    volume = mr.load(*paths, **options)
    mask = np.ones(volume.shape, bool)
    mask[0] = False
    result = mr.cluster(volume, mr.KMeans(n_clusters=4), mask=mask).merge([1, 2])
    for label, name in NAMES.items():
        result = result.rename(
            label, name, "#{:02x}{:02x}{:02x}".format(*COLORS[label])
        )
    return result


def assert_labels(result, xyz, affine):
    labels = mr.Volume({"labels": np.asarray(result.labels)}, result.volume.grid)
    assert_voxels_match(labels, xyz, affine)


def assert_segmentation(result, path):
    seg = hd.seg.segread(path)
    read = seg.get_volume(combine_segments=True)
    assert_labels(result, np.array([0, *NAMES])[read.array], LPS @ read.affine)
    for number, label in enumerate(NAMES, 1):
        segment = seg.get_segment_description(number)
        assert segment.segment_label == NAMES[label]
        color = hd.color.CIELabColor.from_dicom_value(
            segment.RecommendedDisplayCIELabValue
        )
        assert color.to_rgb(clip=True) == COLORS[label]
    return seg


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_seg_nrrd_has_labels_geometry_names_and_colors(tmp_path, rotation):
    save_nifti(tmp_path / "t1.nii", make_unique_values(), make_affine(rotation))
    result = make_named_result(tmp_path / "t1.nii")
    path = result.export(tmp_path / "a.seg.nrrd")
    assert_labels(result, *read_with_itk(path))
    get_metadata = sitk.ReadImage(path).GetMetaData
    for i, label in enumerate(NAMES):
        assert get_metadata(f"Segment{i}_LabelValue") == str(label)
        assert get_metadata(f"Segment{i}_Name") == NAMES[label]
        assert get_metadata(f"Segment{i}_Extent") == "0 11 0 9 0 7"
        color = np.array(get_metadata(f"Segment{i}_Color").split(), float)
        np.testing.assert_allclose(255 * color, COLORS[label], atol=1e-3)
    inner = mr.cluster(result.volume, "kmeans", mask=path, mask_labels=NAMES[3])
    np.testing.assert_array_equal(inner.labels > 0, result.labels == 3)


def test_newline_in_class_name_is_removed_from_nrrd_header(tmp_path):
    result = mr.cluster(make_unique_values(), "kmeans").rename(
        1, "a\\nb\nencoding: raw"
    )
    path = result.export(tmp_path / "a.seg.nrrd")
    assert sitk.ReadImage(path).GetMetaData("Segment0_Name") == "a\\nb encoding: raw"


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_dicom_seg_has_labels_and_references_source_series(tmp_path, rotation):
    study = {"StudyInstanceUID": "1.9", "FrameOfReferenceUID": "1.8", "StudyID": "Doe"}
    files = save_dicom(
        tmp_path / "in", make_unique_values(), make_affine(rotation), number=2, **study
    )
    save_dicom(
        tmp_path / "in",
        make_unique_values(seed=1),
        make_affine(rotation),
        "b",
        SeriesDescription="b",
    )
    result = make_named_result(tmp_path / "in", channels=["scan", "b"])
    path = result.export(tmp_path / "in" / "a.dcm")
    seg = assert_segmentation(result, path)
    assert (seg.StudyInstanceUID, seg.FrameOfReferenceUID) == ("1.9", "1.8")
    assert seg.PatientID == "PID90210"
    assert b"Doe" not in path.read_bytes()
    by_slice = seg.get_pixels_by_source_instance(
        [dcmread(file).SOPInstanceUID for file in files], combine_segments=True
    )
    assert_labels(result, np.array([0, *NAMES])[by_slice.T], make_affine(rotation))
    assert mr.load(tmp_path / "in").names == ("b", "scan")


def test_dicom_seg_of_result_on_non_dicom_grid(tmp_path):
    save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    save_nifti(
        tmp_path / "t1.nii",
        make_unique_values((8, 14, 20)),
        make_affine((0, 0, 0), (1, 1, 1)),
    )
    result = make_named_result(tmp_path / "t1.nii", tmp_path / "in")
    assert_segmentation(result, result.export(tmp_path / "a.dcm"))


def test_dicom_seg_of_mosaic_source(tmp_path):
    with gzip.open(
        Path(nib.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz"
    ) as f:
        data = dcmread(f)
    data.PixelData = (
        np.random.default_rng(0).integers(999, size=896**2, dtype="u2").tobytes()
    )
    data.save_as(tmp_path / "mosaic.dcm")
    result = make_named_result(tmp_path / "mosaic.dcm")
    assert_segmentation(result, result.export(tmp_path / "a.dcm"))


def test_export_requires_overwrite_and_never_replaces_inputs(tmp_path):
    files = save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    scan = files[0].rename(files[0].with_suffix(".dcm"))
    result = make_named_result(tmp_path / "in")
    path = result.export(tmp_path / "a.seg.nrrd")
    with pytest.raises(InputError, match="exists"):
        result.export(path)
    result.export(path, overwrite=True)
    inner = mr.cluster(result.volume, "kmeans", mask=path)
    for target in (path, scan):
        with pytest.raises(InputError, match="is an input"):
            inner.export(target, overwrite=True)


@pytest.mark.parametrize(
    ("name", "cause"), [("a.dcm", "none are available"), ("a.nrrd", "should end in")]
)
def test_failed_export_writes_no_files(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        mr.cluster(make_unique_values(), "kmeans").export(tmp_path / "out" / name)
    assert not list(tmp_path.iterdir())


def test_dicom_seg_truncates_long_segment_label(tmp_path):
    save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    result = mr.cluster(tmp_path / "in").rename(1, "a" + "ê" * 40).rename(2, " ")
    first, second, _ = dcmread(result.export(tmp_path / "a.dcm")).SegmentSequence
    assert (first.SegmentLabel, second.SegmentLabel) == ("a" + "ê" * 31, "Segment 2")
