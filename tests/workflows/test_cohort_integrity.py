"""Reruns, moves, kills and concurrent reviews of a batch lose no edit or verdict."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti
from image_files import make_affine, make_unique_values, save_dicom

import napari_mrclust as mr
from napari_mrclust.viewer.review import SubjectTransition

SHAPE = (12, 10, 6)
KILL_DURING_SAVE = """
import os, signal, sys
import napari_mrclust as mr

cohort = mr.Cohort(sys.argv[1])
result = cohort.load("a").rename(3, "New")
remaining, directory = int(sys.argv[2]), str(cohort.folder / "a")

def kill_at_rename(event, args):
    global remaining
    if event == "os.rename" and directory in map(os.path.dirname, args[:2]):
        remaining -= 1
        if not remaining:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_rename)
cohort.save("a", result)
"""


def add_subject(study, name):
    rng = np.random.default_rng(ord(name))
    (study / name).mkdir(parents=True)
    for stem in ("t1", "t2", "adc"):
        values = rng.normal(rng.permutation([50, 50, 100, 100, 150, 150]), 4, SHAPE)
        save_nifti(study / name / f"{stem}.nii", values.astype(np.float32))


def run_batch(study, output, **options):
    defaults = {"mask": "none", "measure": ["adc"], "pooled": True, "sweep": []}
    return mr.batch(study, "kmeans", output, **defaults | options).set_index("subject")


def read_table(output):
    return pd.read_csv(output / "cohort.csv", index_col="subject")


def read_labels(directory):
    return np.array(mr.load_result(directory).labels)


def paint_slice(result, index):
    labels = np.array(result.labels)
    labels[index] = labels[index] % 3 + 1
    return result.with_labels(labels)


def swap_directories(first, second):
    temporary = first.rename(first.with_name("temporary"))
    second.rename(first)
    temporary.rename(second)


@pytest.fixture
def study(tmp_path):
    for name in "abc":
        add_subject(tmp_path / "root/study", name)
    return tmp_path / "root/study"


@pytest.fixture
def output(study):
    """A pooled batch in which 'a' is edited and accepted, and 'b' is rejected."""
    run_batch(study, study.parent / "out")
    cohort = mr.Cohort(study.parent / "out")
    cohort.save("a", paint_slice(cohort.load("a"), 0))
    cohort.judge("a", "accepted")
    cohort.judge("b", "rejected", "motion")
    return cohort.folder


def test_added_subject_gets_existing_model(study, output):
    model, before = (output / "model.json").read_bytes(), read_table(output)
    add_subject(study, "d")
    assert run_batch(study, output).attrs["resumed"] == 3
    assert (output / "model.json").read_bytes() == model
    columns = ["status", "verdict", "note", "edited", "Class 1 mL", "Class 1 mean adc"]
    pd.testing.assert_frame_equal(read_table(output)[columns][:3], before[columns])
    files = [study / "d/t1.nii", study / "d/t2.nii"]
    expected = mr.apply(output / "model.json", files, mask="none").labels
    np.testing.assert_array_equal(read_labels(output / "d"), expected)


def test_refit_replaces_model_and_keeps_edits(study, output):
    model, labels = (output / "model.json").read_bytes(), read_labels(output / "a")
    add_subject(study, "d")
    table = run_batch(study, output, refit=True)
    assert (output / "model.json").read_bytes() != model
    assert "was edited" in table["error"]["a"]
    np.testing.assert_array_equal(read_labels(output / "a"), labels)
    with pytest.raises(mr.InputError, match="needs pooled"):
        mr.batch(study, "kmeans", output, refit=True)


@pytest.mark.parametrize(
    ("options", "expected_file"),
    [
        ({"format": "nrrd"}, "a/labels.nrrd"),
        ({"report": True}, "a/report.html"),
        ({"maps": ["membership"]}, "a/membership.nii.gz"),
        ({"sweep": [2, 3]}, "sweep.csv"),
    ],
)
def test_output_options_keep_review(study, output, options, expected_file):
    labels = read_labels(output / "a")
    for _ in range(2):
        table = run_batch(study, output, **options)
        assert list(table["verdict"]) == ["accepted", "rejected", ""]
        assert list(table["edited"]) == [True, False, False]
    assert (output / expected_file).exists()
    np.testing.assert_array_equal(read_labels(output / "a"), labels)


def test_recompressed_inputs_keep_review(study, output):
    for path in list(study.rglob("*.nii")):
        nib.save(nib.load(path), path.with_suffix(".nii.gz"))
        path.unlink()
    table = run_batch(study, output)
    assert (table.attrs["resumed"], set(table["status"])) == (3, {"done"})
    assert mr.load_result(output / "b").has_sources


@pytest.mark.parametrize("moved", ["both", "output", "study"])
def test_measures_are_recomputed_after_move(study, output, tmp_path, moved):
    if moved == "both":
        root = study.parent.rename(tmp_path / "moved")
        study, output = root / "study", root / "out"
    elif moved == "output":
        output = output.rename(tmp_path / "moved")
    else:
        study = study.rename(tmp_path / "moved")
        assert run_batch(study, output).attrs["resumed"] == 3
    cohort = mr.Cohort(output)
    for index in (1, 2):
        cohort.save("b", paint_slice(cohort.load("b"), index))
    labels = np.asarray(nib.load(output / "b/labels.nii.gz").dataobj)
    expected = nib.load(study / "b/adc.nii").get_fdata()[labels == 1].mean()
    assert read_table(output)["Class 1 mean adc"]["b"] == pytest.approx(expected)
    measures = pd.read_csv(output / "b/measures.csv")
    assert measures["mean adc"][0] == pytest.approx(expected)


def test_swapped_inputs_with_equal_sizes_and_times_are_detected(study, tmp_path):
    for path in study.rglob("*.nii"):
        os.utime(path, (1e9, 1e9))
    before = run_batch(study, tmp_path / "out")["Class 1 mean t1"]
    swap_directories(study / "a", study / "b")
    after = run_batch(study, tmp_path / "out")["Class 1 mean t1"]
    assert list(after) == list(before[["b", "a", "c"]]) != list(before)


def test_swapped_results_are_refused(study, output, mrclust, tmp_path):
    swap_directories(output / "b", output / "c")
    with pytest.raises(mr.InputError, match="another scan"):
        mr.Cohort(output).load("b")
    assert mrclust("export", output, tmp_path / "{subject}.seg.nrrd").code == 1
    assert [path.name for path in tmp_path.glob("*.nrrd")] == ["a.seg.nrrd"]
    assert list(run_batch(study, output)["status"]) == ["done", "failed", "failed"]


def test_image_of_two_subjects_is_detected_by_voxels(study, tmp_path):
    (study / "b/t2.nii").unlink()
    nib.save(nib.load(study / "a/t2.nii"), study / "b/t2.nii.gz")
    assert list(run_batch(study, tmp_path / "out")["concerns"]) == [
        "Subject 'b' has the same image as 't2'.",
        "Subject 'a' has the same image as 't2'.",
        "",
    ]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("rename_count", [4, 18])
def test_kill_during_save_keeps_old_or_new_edits(study, output, rename_count):
    labels = read_labels(output / "a")
    (output / "a/notes.txt").write_text("mine")
    command = [sys.executable, "-c", KILL_DURING_SAVE, output, str(rename_count)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    row = run_batch(study, output).loc["a"]
    assert list(row[["status", "edited", "verdict"]]) == ["done", True, "accepted"]
    np.testing.assert_array_equal(read_labels(output / "a"), labels)
    assert (output / "a/notes.txt").read_text() == "mine"


def test_second_save_of_one_subject_is_refused(output, tmp_path):
    first, second = mr.Cohort(output), mr.Cohort(output)
    results = [paint_slice(c.load("c"), i) for i, c in enumerate((first, second))]
    first.save("c", results[0])
    with pytest.raises(mr.InputError, match="changed"):
        second.save("c", results[1])
    np.testing.assert_array_equal(read_labels(output / "c"), results[0].labels)
    results[1].save(tmp_path / "elsewhere")
    first.save("c", paint_slice(results[0], 2))


def test_external_edit_of_open_subject_survives_verdict(output):
    cohort = mr.Cohort(output)
    result = cohort.load("c")
    save_nifti(output / "c/labels.nii.gz", np.full(SHAPE, 2, np.uint8))
    with pytest.raises(mr.InputError, match="changed"):
        SubjectTransition(cohort, "c", paint_slice(result, 0), "accepted")()
    cohort.judge("c", "accepted")
    assert read_table(output)["Class 2 share"]["c"] == 1


def test_note_from_stale_handle_keeps_other_verdict(output):
    stale = mr.Cohort(output)
    mr.Cohort(output).judge("c", "rejected")
    SubjectTransition(stale, "c", note="noisy")()
    assert list(read_table(output).loc["c", ["verdict", "note"]]) == [
        "rejected",
        "noisy",
    ]


def test_renamed_class_keeps_one_column(output):
    cohort, before = mr.Cohort(output), read_table(output)
    cohort.save("a", cohort.load("a").rename(1, "Class 2 core").rename(2, "Rim"))
    pd.testing.assert_frame_equal(read_table(output), before)
    for name in "bc":
        cohort.save(name, cohort.load(name).rename(2, "Rim"))
    after = read_table(output)
    assert list(after) == [column.replace("Class 2", "Rim") for column in before]
    assert list(after["Rim mean adc"]) == list(before["Class 2 mean adc"])


def test_export_follows_table(study, output, mrclust, tmp_path):
    shutil.rmtree(study / "b")
    (study / "c/t2.nii").write_bytes(b"truncated")
    assert list(run_batch(study, output)["status"]) == ["done", "failed"]
    save_nifti(output / "a/labels.nii.gz", np.full(SHAPE, 2, np.uint8))
    outcome = mrclust("export", output, tmp_path / "exports/{subject}.seg.nrrd")
    assert read_table(output)["Class 2 share"]["a"] == 1
    assert (outcome.code, "c: skipped" in outcome.err) == (0, True)
    assert [path.name for path in (tmp_path / "exports").iterdir()] == ["a.seg.nrrd"]


def test_pages_do_not_name_dicom_patients(tmp_path):
    study, output = tmp_path / "study", tmp_path / "out"
    for name in ("DOE_JANE_PID90210", "control", "Doe Jane damaged"):
        files = save_dicom(study / name, make_unique_values(), make_affine())
    files[0].write_bytes(files[0].read_bytes()[:-40])
    table = mr.batch(study, "kmeans", output, report=True).set_index("subject")
    assert table["status"]["Doe Jane damaged"] == "failed"
    assert table["folder"]["control"] == "control"
    alias = table["folder"]["DOE_JANE_PID90210"]
    mr.Cohort(output).judge("DOE_JANE_PID90210", "accepted")
    assert f'href="{alias}/report.html"' in (output / "index.html").read_text("utf-8")
    for page in output.rglob("*.html"):
        text = page.read_text("utf-8").lower()
        assert not [s for s in ("doe_", "doe ", "_jane", " jane", "90210") if s in text]
    save_dicom(study / "A Doe", make_unique_values(seed=1), make_affine())
    row = (
        mr.batch(study, "kmeans", output).set_index("subject").loc["DOE_JANE_PID90210"]
    )
    assert list(row[["folder", "verdict"]]) == [alias, "accepted"]


def test_reviewed_batch_of_release_0_2_migrates(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "saved/batches/0.2.0.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    study, output = tmp_path / "study", tmp_path / "pooled"
    before, model = read_table(output), (output / "model.json").read_bytes()
    shutil.copytree(study / "b", study / "c")
    run_batch(study, output, mask="mask.nii", seed=0, scaling="channel", format="nii")
    after = read_table(output)
    assert (output / "model.json").read_bytes() == model
    columns = ["status", "verdict", "note", "edited", "Class 1 mL", "Class 1 mean adc"]
    pd.testing.assert_frame_equal(after[columns][:2], before[columns])
    assert after["Class 3 mL"]["a"] == before["Bright mL"]["a"]
    assert run_batch(study, output, mask="mask.nii", format="nii").attrs["resumed"] == 3


def test_newer_manifest_is_refused(output):
    (output / ".batch/a.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(mr.InputError, match="upgrade"):
        mr.Cohort(output)
