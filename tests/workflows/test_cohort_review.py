"""A batch's index page, and the review of its subjects."""

import re
import shutil
import tarfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti

import napari_mrclust as mr

DARK_SLICE_COUNTS = {"a": 10, "b": 11, "<i>odd": 35, "d": 9, "e": 10}
"""How many of 50 slices are dark."""


@pytest.fixture
def rerun_batch(tmp_path):
    rng, files = np.random.default_rng(0), {"lost": tmp_path / "lost.nii"}
    for i, (name, n) in enumerate(DARK_SLICE_COUNTS.items()):
        values = rng.normal([50] * n + [100] * (50 - n), 3, (10, 10, 50))
        files[name] = {"t1": save_nifti(tmp_path / f"{i}.nii", values)}
    options = {"mask": "none", "pooled": True, "adapt": False, "sweep": [2, 3]}

    def run_batch(classes=2, **extra_options):
        method = mr.KMeans(n_clusters=classes)
        return mr.batch(files, method, tmp_path / "out", **options, **extra_options)

    run_batch()
    return run_batch


@pytest.fixture
def cohort(rerun_batch, tmp_path):
    return mr.Cohort(tmp_path / "out")


def read_table(cohort):
    table = pd.read_csv(
        cohort.folder / "cohort.csv", index_col=0, dtype={"verdict": str}
    )
    return table.fillna({"verdict": ""})


def test_index_sorts_by_review_priority_and_escapes_names(cohort):
    page = (cohort.folder / "index.html").read_text("utf-8")
    assert re.findall("<h3>(.*)</h3>", page) == ["lost", "&lt;i&gt;odd", *"abde"]
    assert page.count('class="strip"') == len(DARK_SLICE_COUNTS)
    assert page.count("<circle") == 3 * len(DARK_SLICE_COUNTS)
    assert "<i>odd" not in page
    assert cohort.names == ("<i>odd", *"abde")
    assert "share of Class 1 high" in cohort.doubt("<i>odd")
    assert not cohort.doubt("a")


def test_verdicts_and_edits_update_table_and_survive_resume(cohort, rerun_batch):
    result = cohort.load("a")
    labels = np.array(result.labels)
    labels[0] = 2
    cohort.save("a", result.with_labels(labels))
    cohort.judge("a", "accepted", "=one slice")
    mr.Cohort(cohort.folder).judge("b", "rejected")
    cohort.judge("d", "", "later")
    table = read_table(cohort)
    assert list(table["verdict"][1:]) == ["accepted", "rejected", "", "", ""]
    assert list(table["edited"][1:]) == [True, False, False, False, False]
    assert (table["Class 1 mL"]["a"], table["note"]["a"]) == (0.9, "'=one slice")
    assert "Rejected</span>" in (cohort.folder / "index.html").read_text("utf-8")
    rerun_batch()
    pd.testing.assert_frame_equal(read_table(cohort), table)


def test_verdict_is_cleared_when_labels_change(cohort, rerun_batch):
    cohort.judge("a", "accepted", "fine")
    assert rerun_batch(overwrite=True)["verdict"][1] == "accepted"
    row = rerun_batch(classes=3).iloc[1]
    assert row["verdict"] == ""
    assert row["note"] == "Was accepted before it was done again. fine"


def test_refresh_imports_external_label_edits(cohort):
    image = nib.load(path := cohort.folder / "b/labels.nii.gz")
    save_nifti(path, np.full(image.shape, 2, np.uint8), image.affine)
    assert [name for name in cohort.names if cohort.is_stale(name)] == ["b"]
    cohort.refresh()
    assert read_table(cohort)["Class 2 mL"]["b"] == 5
    assert cohort["b"].edited


def test_invalid_calls_raise_and_leave_table_unchanged(cohort, tmp_path):
    before = read_table(cohort)
    for call, cause in [
        (lambda: cohort.save("a", cohort.load("b")), "not the result"),
        (lambda: cohort.judge("a", "good"), "verdict must be"),
        (lambda: cohort.judge("z", "accepted"), "no subject 'z'"),
        (lambda: cohort.load("lost"), "does not exist"),
        (lambda: mr.Cohort(tmp_path), "not the output"),
    ]:
        with pytest.raises(mr.InputError, match=cause):
            call()
    pd.testing.assert_frame_equal(read_table(cohort), before)


def test_edited_table_is_backed_up(cohort):
    read_table(cohort).assign(age=40).to_csv(cohort.folder / "cohort.csv")
    cohort.judge("a", "accepted")
    cohort.judge("b", "accepted")
    (backup_path,) = cohort.folder.glob("cohort *")
    assert set(pd.read_csv(backup_path)["age"]) == {40}


def test_moved_batch_of_release_0_1_can_be_reviewed(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "saved/batches/0.1.0.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    before = pd.read_csv(tmp_path / "pooled/cohort.csv", index_col="subject")
    cohort = mr.Cohort(tmp_path / "pooled")
    cohort.save("a", cohort.load("a").merge([1, 2]))
    shutil.rmtree(tmp_path / "study")
    cohort.judge("b", "rejected")
    after = read_table(cohort)
    assert after["psnr"]["b"] == before["psnr"]["b"]
    assert after["Class 2 mL"]["a"] == 0
    assert list(after["verdict"]) == ["", "rejected"]
