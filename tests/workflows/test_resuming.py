"""Rerunning a batch, also one of release 0.1.0, preserves results and edits."""

import gzip
import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti

import napari_mrclust as mr
from napari_mrclust.workflows.cohort import migration

RELEASE_ARCHIVE = Path(__file__).parents[1] / "saved" / "batches" / "0.1.0.tar.gz"
"""Two batches of two subjects, whose manifests identify a file by its size only."""
MODELS = sorted(RELEASE_ARCHIVE.parents[1].glob("format-1/models/*.gz"))


@pytest.fixture
def root(tmp_path):
    with tarfile.open(RELEASE_ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def edit_labels_externally(directory):
    """Move one voxel from class 1 to class 3, as another program would."""
    image = nib.load(directory / "labels.nii.gz")
    labels = np.asarray(image.dataobj).copy()
    labels[tuple(np.argwhere(labels == 1)[0])] = 3
    save_nifti(directory / "labels.nii.gz", labels, image.affine)
    return (directory / "labels.nii.gz").read_bytes()


@pytest.mark.parametrize(("name", "more"), [("each", []), ("pooled", ["--pooled"])])
def test_batch_of_release_0_1_resumes(root, mrclust, monkeypatch, name, more):
    monkeypatch.setattr(migration, "_compute_stamp", lambda path: path.stat().st_size)
    out = root / name
    before, record = (
        pd.read_csv(out / "cohort.csv"),
        (out / "b/result.json").read_text(),
    )
    edited = edit_labels_externally(out / "a")
    outcome = mrclust(
        "batch", "kmeans", root / "study", "-o", out, "--mask", "mask.nii", *more
    )
    assert (outcome.code, outcome.err) == (0, "")
    assert "(2 from an earlier run)" in outcome.out
    assert (out / "a/labels.nii.gz").read_bytes() == edited
    assert (out / "b/result.json").read_text() == record
    after = pd.read_csv(out / "cohort.csv")
    np.testing.assert_allclose(after["Class 3 mL"] - before["Class 3 mL"], [1e-3, 0])
    assert after["psnr"][1] == pytest.approx(before["psnr"][1])


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("change", ["rename", "scan", "report", "model"])
def test_edits_survive_changed_inputs_and_deleted_files(root, change, pooled):
    study, out = root / "study", root / "out"
    options = {"mask": "mask.nii", "report": True, "pooled": pooled}
    before = mr.batch(study, "kmeans", out, **options)
    edited = edit_labels_externally(out / "a")
    if change == "rename":
        study = study.rename(root / "renamed")
    elif change == "scan":
        shutil.copy(study / "b/t1.nii", study / "a/t1.nii")
    else:
        (out / "a" / {"report": "report.html", "model": "model.json"}[change]).unlink()
    table = mr.batch(study, "kmeans", out, **options)
    assert (out / "a/labels.nii.gz").read_bytes() == edited
    if change in ("rename", "report"):
        assert table["Class 3 mL"][0] == pytest.approx(before["Class 3 mL"][0] + 1e-3)
    else:
        assert "was edited" in table["error"][0]
    mr.batch(study, "kmeans", out, overwrite=True, **options)
    assert (out / "a/labels.nii.gz").read_bytes() != edited


def test_concurrent_batch_in_same_directory_raises(root):
    call, errors = (root / "study", "kmeans", root / "out"), []
    run_batch = partial(mr.batch, mask="auto")

    def start_second_batch(stage, outcome, total):
        if (stage, outcome) == ("Subjects", 0):
            with ThreadPoolExecutor(1) as executor:
                errors.append(executor.submit(run_batch, *call, seed=1).exception())

    with mr.watch(start_second_batch):
        assert set(run_batch(*call)["status"]) == {"done"}
    assert "Another run is writing" in str(errors[0])


def test_subject_list_is_never_overwritten(root):
    (root / "cohort.csv").write_text(text := "subject,t1\na,study/a/t1.nii\n")
    with pytest.raises(mr.InputError, match="is an input"):
        mr.batch(root / "cohort.csv", "kmeans", root, overwrite=True)
    assert (root / "cohort.csv").read_text() == text


@pytest.mark.parametrize("packed", MODELS, ids=lambda path: path.name)
def test_version_1_digests_of_released_models_are_unchanged(packed, tmp_path):
    """Otherwise an edited subject would fail, as if it held another fit."""
    text = gzip.decompress(packed.read_bytes())
    (tmp_path / "model.json").write_bytes(text)
    stored, model = json.loads(text)["model"], mr.load_model(tmp_path)
    assert migration._digest_fit(model.fit) == migration._digest_with_salt(
        stored["fit"]
    )
    assert migration._digest_with_salt(model.method) == migration._digest_with_salt(
        stored["method"]
    )
