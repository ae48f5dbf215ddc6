"""``mrclust export``, and ``--mask-labels`` in every command."""

import highdicom as hd
import numpy as np
import pytest
from helpers import save_nifti
from image_files import make_affine, make_unique_values, read_with_itk, save_dicom

import napari_mrclust as mr

MASK_LABELS = (make_unique_values(seed=9) % 5).astype("u1")


@pytest.fixture
def mrclust(mrclust):
    def run_and_check(*args):
        outcome = mrclust(*args)
        assert outcome.code == 0, outcome.err

    return run_and_check


@pytest.fixture
def cohort(tmp_path):
    for seed, name in enumerate(("p1", "p2")):
        directory = tmp_path / "study" / name
        directory.mkdir(parents=True)
        save_nifti(directory / "t1.nii", make_unique_values(seed=seed), make_affine())
        save_nifti(directory / "seg.nii", MASK_LABELS, make_affine())
    return tmp_path / "study"


def read_foreground(directory):
    return read_with_itk(directory / "labels.nii.gz")[0] > 0


def test_a_saved_result_is_exported_as_dicom(mrclust, tmp_path):
    save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    mrclust("run", "kmeans", tmp_path / "in", "-o", tmp_path / "out")
    mrclust("export", tmp_path / "out", tmp_path / "a.dcm")
    exported = hd.seg.segread(tmp_path / "a.dcm").get_volume(combine_segments=True)
    labels = np.asarray(mr.load_result(tmp_path / "out").labels)
    assert (
        np.bincount(exported.array.ravel()).tolist()
        == np.bincount(labels.ravel()).tolist()
    )


@pytest.mark.parametrize("pooled", [[], ["--pooled"]])
def test_batch_accepts_mask_labels_and_is_exported(mrclust, cohort, tmp_path, pooled):
    output_directory, masks = tmp_path / "out", ["--mask", "seg.nii", "--mask-labels"]
    # Changing the labels changes the settings, so the batch is not resumed.
    for labels in ([1, 4], [2]):
        text = ",".join(map(str, labels))
        mrclust(
            "batch", "kmeans", cohort, "-o", output_directory, *masks, text, *pooled
        )
        np.testing.assert_array_equal(
            read_foreground(output_directory / "p2"), np.isin(MASK_LABELS, labels)
        )
    mrclust("export", output_directory, tmp_path / "x" / "{subject}.seg.nrrd")
    for name in ("p1", "p2"):
        np.testing.assert_array_equal(
            read_with_itk(tmp_path / "x" / f"{name}.seg.nrrd")[0],
            read_with_itk(output_directory / name / "labels.nii.gz")[0],
        )


def test_run_apply_and_compare_accept_mask_labels(mrclust, cohort, tmp_path):
    arguments = [cohort / "p1/t1.nii", "--mask", cohort / "p1/seg.nii", "--mask-labels"]
    mrclust("run", "kmeans", *arguments, "1,4", "-o", tmp_path / "a")
    np.testing.assert_array_equal(
        read_foreground(tmp_path / "a"), np.isin(MASK_LABELS, [1, 4])
    )
    mrclust("apply", tmp_path / "a", *arguments, "3", "-o", tmp_path / "b")
    np.testing.assert_array_equal(read_foreground(tmp_path / "b"), MASK_LABELS == 3)
    mrclust("compare", *arguments, "3", "--methods", "kmeans", "-o", tmp_path / "c")
