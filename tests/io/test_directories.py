"""Selection of the files in a directory as channels or slices."""

from threading import Barrier

import numpy as np
import pytest
from helpers import save_nifti
from image_files import (
    AFFINE_WRITERS,
    make_affine,
    make_unique_values,
    save_dicom,
    save_zarr,
)
from PIL import Image

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.io.directories import read_directory
from napari_mrclust.io.images import can_read


def test_masks_and_labels_are_skipped_with_a_note(head_directory):
    assert can_read(head_directory)
    volume = mr.load(head_directory)
    assert volume.names == ("flair", "pd", "t1", "t2")
    assert "'brain.nii.gz', 'truth.nii.gz'" in volume.notes[0]


@pytest.mark.parametrize(
    ("name", "is_channel"),
    [
        *((n, False) for n in ("brainmask", "T1_seg", "GOLD_STANDARD", "tumourROI")),
        *((n, False) for n in ("sub-01_dseg", "aparc+aseg", "labels2", "lesionMask")),
        *((n, True) for n in ("t1_masked", "T1_brain", "brain", "thyroid", "segue")),
    ],
)
def test_only_unambiguous_mask_names_are_skipped(tmp_path, name, is_channel):
    for stem in ("scan", name):
        save_nifti(tmp_path / f"{stem}.nii", make_unique_values())
    assert (name in mr.load(tmp_path).names) == is_channel


def test_paired_files_load_once_and_previews_are_skipped(tmp_path):
    AFFINE_WRITERS["pair.hdr"](tmp_path / "echo10.hdr", make_unique_values(), np.eye(4))
    AFFINE_WRITERS["a.mhd"](tmp_path / "echo2.mhd", make_unique_values(), np.eye(4))
    save_zarr(tmp_path / "echo3.ome.zarr", [make_unique_values().T])
    Image.fromarray(make_unique_values((5, 5), np.uint8)).save(tmp_path / "preview.png")
    (tmp_path / "._echo1.nii").write_bytes(b"left by macOS")
    assert mr.load(tmp_path).names == ("echo2", "echo3", "echo10")
    save_dicom(tmp_path / "raw", make_unique_values(), make_affine())
    Image.fromarray(make_unique_values((5, 5), np.uint8)).save(
        tmp_path / "raw" / "preview.png"
    )
    assert mr.load(tmp_path / "raw").names == ("scan",)


def test_dicom_and_pictures_take_precedence_over_mask(tmp_path):
    save_nifti(tmp_path / "mask.nii", make_unique_values())
    assert mr.load(tmp_path).names == ("mask",)
    Image.fromarray(make_unique_values((5, 5), np.uint8)).save(tmp_path / "photo.png")
    assert mr.load(tmp_path).names == ("photo",)
    save_dicom(tmp_path, make_unique_values(), make_affine())
    assert mr.load(tmp_path).names == ("scan",)


def test_result_maps_in_input_directory_are_skipped(tmp_path):
    save_nifti(tmp_path / "t1.nii", make_unique_values())
    mr.cluster(mr.load(tmp_path), mr.KMeans(n_clusters=2), mask="none").save(tmp_path)
    assert mr.load(tmp_path).names == ("t1",)


def test_numbered_picture_count_selects_slices_or_channels(tmp_path):
    values = make_unique_values((12, 6, 9), np.uint8)
    for i, plane in enumerate(values, 1):
        Image.fromarray(plane).save(tmp_path / f"t{i}.png")
        if i == 2:
            assert mr.load(tmp_path).names == ("t1", "t2")
    np.testing.assert_array_equal(mr.load(tmp_path)[tmp_path.name], values)
    Image.fromarray(values[0].T).save(tmp_path / "t5.png")
    with pytest.raises(InputError, match=r"t5\.png' is 6x9x1"):
        mr.load(tmp_path)


def test_directory_without_images_raises(tmp_path):
    (tmp_path / "notes.txt").write_text("none here")
    assert not can_read(tmp_path)
    with pytest.raises(InputError, match="holds no images"):
        mr.load(tmp_path)


@pytest.mark.parametrize("subject", ["lesion07", "sub-roi"])
def test_mask_term_in_subject_name_is_ignored(tmp_path, subject):
    for suffix in ("t1", "t2", "seg"):
        save_nifti(tmp_path / f"{subject}_{suffix}.nii", make_unique_values())
    assert mr.load(tmp_path).names == (f"{subject}_t1", f"{subject}_t2")


def test_files_are_read_concurrently_and_keep_order(tmp_path):
    barrier = Barrier(2, timeout=10)

    def read_file(path):
        barrier.wait()
        return [mr.Volume.from_arrays({path.stem: make_unique_values()})]

    files = [tmp_path / f"echo{i}.nii" for i in range(12)]
    volumes = read_directory(tmp_path, files, read_file)
    assert [volume.names[0] for volume in volumes] == [file.stem for file in files]


@pytest.mark.parametrize(
    "names",
    [
        "patient0 patient1",
        "visit1_t1 visit2_t2",
        "sub-01_T1w sub-01_space-MNI_T2w",
        "sub-01_chunk-1_T1w sub-01_chunk-2_T1w",
    ],
)
def test_directory_of_several_subjects_requires_explicit_channels(tmp_path, names):
    files = [
        save_nifti(tmp_path / f"{name}.nii", make_unique_values())
        for name in names.split()
    ]
    with pytest.raises(InputError, match="do not belong together"):
        mr.load(tmp_path)
    assert mr.load(files).names == mr.load(tmp_path, channels=names.split()).names
