"""Channel names and values from vendor tags, against dcm2niix's own conversion."""

import subprocess

import dcm2niix
import nibabel as nib
import numpy as np
import pytest
from image_files import (
    assert_voxels_match,
    make_affine,
    make_dicom_slice,
    make_unique_values,
)
from pydicom import dcmwrite, uid
from pydicom.dataset import Dataset

import napari_mrclust as mr
from napari_mrclust.core.image_names import get_contrast
from napari_mrclust.core.image_roles import is_phase_name

PHASE = {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}


def write_volumes(directory, volume_tags, syntax=uid.ExplicitVRLittleEndian, **shared):
    """Write one volume for each dict of tags; "private" is a (tag, VR, value)."""
    directory.mkdir()
    for index, tags in enumerate(volume_tags):
        tags = {"SeriesDescription": "t1", **shared, **tags}
        private = tags.pop("private", None)
        for k in range(8):
            number, values = 8 * index + k + 1, make_unique_values(seed=index)[..., k]
            data = make_dicom_slice(
                values, make_affine(), k, InstanceNumber=number, **tags
            )
            if private:
                data.add_new(*private)
            data.file_meta.TransferSyntaxUID = syntax
            dcmwrite(directory / f"{number}.dcm", data, enforce_file_format=True)
    return directory


def run_dcm2niix(directory):
    command = [dcm2niix.bin, "-g", "i", "-p", "n", "-f", "%s", "-o", directory.parent]
    subprocess.run([*command, directory], check=True, capture_output=True)


def assert_equals_nifti(volume, name, path, index=0):
    image = nib.load(path)
    values = image.get_fdata().reshape(*image.shape[:3], -1)[..., index]
    assert_voxels_match(volume, values, image.affine, volume.names.index(name))


def test_phase_series_with_the_description_of_its_magnitude(tmp_path):
    directory = write_volumes(tmp_path / "in", [{}, {"number": 2, **PHASE}])
    run_dcm2niix(directory)
    volume = mr.load(directory)
    assert volume.names == ("t1", "t1 phase")
    assert_equals_nifti(volume, "t1 phase", tmp_path / "2_ph.nii")


@pytest.mark.parametrize("tag", ["AcquisitionNumber", "EchoTime", "number"])
def test_repeated_phase_images_are_never_anatomy(tmp_path, tag):
    directory = write_volumes(tmp_path / "in", [{tag: 1}, {tag: 2}], **PHASE)
    names = mr.load(directory).names
    assert [(is_phase_name(n), get_contrast(n)) for n in names] == [(True, None)] * 2


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
)
def test_ge_private_image_type_names_the_component(tmp_path, syntax):
    tags = [{"private": (0x0043102F, "SS", code)} for code in range(4)]
    directory = write_volumes(tmp_path / "in", tags, syntax, Manufacturer="GE MEDICAL")
    run_dcm2niix(directory)
    volume = mr.load(directory)
    stems = {
        "magnitude": "1",
        "phase": "1_ph",
        "real": "1_real",
        "imaginary": "1_imaginary",
    }
    for component, stem in stems.items():
        assert_equals_nifti(volume, f"t1 {component}", tmp_path / f"{stem}.nii")


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
)
@pytest.mark.parametrize(
    ("manufacturer", "tag", "vr"),
    [
        ("SIEMENS", 0x0019100C, "IS"),
        ("Philips", 0x20011003, "FL"),
        ("UIH", 0x00651009, "FD"),
    ],
)
def test_private_b_values_name_the_channels(tmp_path, manufacturer, tag, vr, syntax):
    tags = [{"private": (tag, vr, b_value)} for b_value in (0, 1000, 500)]
    shared = {"Manufacturer": manufacturer, "SeriesDescription": "dwi"}
    directory = write_volumes(tmp_path / "in", tags, syntax, **shared)
    run_dcm2niix(directory)
    volume = mr.load(directory)
    assert volume.names == ("dwi b 0", "dwi b 500", "dwi b 1000")
    for index, b_value in enumerate(np.loadtxt(tmp_path / "1.bval")):
        assert_equals_nifti(volume, f"dwi b {b_value:g}", tmp_path / "1.nii", index)


@pytest.mark.parametrize(
    ("description", "agent", "expected"),
    [
        ("t1_mprage", "Gadovist", "t1ce"),
        ("t1_mprage", "NONE", "t1"),
        ("t1_mprage", "", "t1"),
        ("t1_mprage_pre", "Gadovist", "t1"),
        ("t2_flair", "Gadovist", "flair"),
    ],
)
def test_contrast_agent_marks_a_t1(tmp_path, description, agent, expected):
    tags = {"SeriesDescription": description, "ContrastBolusAgent": agent}
    (name,) = mr.load(write_volumes(tmp_path / "in", [tags])).names
    assert get_contrast(name) == expected


@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"RescaleSlope": 1, "RescaleIntercept": 0},
        {"RescaleSlope": 2, "RescaleIntercept": 3},
        {"Manufacturer": "SIEMENS"},
    ],
)
def test_real_world_value_mapping_gives_dcm2niix_values(tmp_path, tags):
    mapping = Dataset()
    mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept = 0.001, 0.5
    shared = {"Manufacturer": "Philips", "RealWorldValueMappingSequence": [mapping]}
    directory = write_volumes(tmp_path / "in", [tags], **shared)
    run_dcm2niix(directory)
    assert_equals_nifti(mr.load(directory), "t1", tmp_path / "1.nii")
