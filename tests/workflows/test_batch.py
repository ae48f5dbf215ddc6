import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from helpers import compute_mean_dice, save_nifti

import napari_mrclust as mr
from napari_mrclust.model.options import ClusterOptions
from napari_mrclust.workflows.cohort.table import compute_modified_z_scores

GAINS = {"a": (1, 1), "b": (40, 3), "c": (0.02, 9)}

KILL_DURING_SECOND_SUBJECT = """
import os, signal, sys
import napari_mrclust as mr

def kill_on_open(event, args):
    if event == "open" and str(args[0]).endswith("typicality.nii.gz"):
        if os.path.exists(os.path.join(sys.argv[2], "a", "result.json")):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_on_open)
mr.batch(sys.argv[1], "kmeans", sys.argv[2], pooled=True, mask="auto", jobs=1)
"""


@pytest.fixture
def study(head, tmp_path):
    """Three subjects: one head at different gains, each with its mask."""
    for name, gains in GAINS.items():
        directory = tmp_path / "study" / name
        directory.mkdir(parents=True)
        arrays = {
            c.lower(): head.volume[c].astype(np.float32) * gain
            for c, gain in zip(("T1", "T2"), gains, strict=True)
        }
        for stem, array in {**arrays, "mask": head.brain.astype(np.uint8)}.items():
            save_nifti(directory / f"{stem}.nii", array.T, head.volume.grid.affine)
    return tmp_path / "study"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run_batch(*args, mask="auto", **options):
    return mr.batch(*args, mask=mask, **options)


def read_labels(directory):
    return np.asarray(mr.load(directory / "labels.nii.gz")["labels"])


def get_result_mtimes(out):
    return {p.parent.name: p.stat().st_mtime_ns for p in out.glob("[!.]*/result.json")}


def run_and_list_recomputed(out, *args, **options):
    before = get_result_mtimes(out)
    run_batch(*args, out, **options)
    return sorted(
        name
        for name, mtime in get_result_mtimes(out).items()
        if mtime != before.get(name)
    )


def test_row_matches_single_run(study, out, head):
    table = mr.batch(study, "fcm", out, mask="mask.nii", seed=3).set_index("subject")
    files = [study / "b/t1.nii", study / "b/t2.nii"]
    single = mr.cluster(files, "fcm", mask=head.brain, seed=3)
    np.testing.assert_array_equal(read_labels(out / "b"), single.labels)
    row = table.loc["b"]
    assert [row[f"Class {i} mL"] for i in (1, 2, 3)] == list(single.classes["mL"])
    assert row["voxels"] == head.brain.sum()
    assert row["rmse"] == pytest.approx(single.fidelity().rmse)
    assert row["ici"] == pytest.approx(single.sicm().ici)
    typicality = np.asarray(single.typicality)[head.brain].mean()
    assert row["typicality"] == pytest.approx(typicality, rel=1e-4)
    on_disk = pd.read_csv(out / "cohort.csv")
    np.testing.assert_allclose(on_disk["total mL"], table["total mL"])
    assert mr.load_result(out / "b").has_sources


def test_saved_subject_reopens_and_script_reproduces_labels(study, out):
    for file in (study / "a").iterdir():
        file.rename(file.with_name(f"a_{file.name}"))
    run_batch([study / "a"], "kmeans", out, channels=["T2w", "T1w"])
    reopened, names = mr.load_result(out / "a"), {}
    assert reopened.volume.names == ("t2", "t1")
    exec(reopened.script(), names)
    np.testing.assert_array_equal(names["result"].labels, read_labels(out / "a"))


@pytest.mark.parametrize("options", [{}, {"block": (2, 2)}, {"bias_correction": True}])
def test_pooled_labels_are_invariant_to_gain(study, out, options):
    mr.batch(study, "kmeans", out, pooled=True, mask="mask.nii", **options)
    for name in "bc":
        assert (read_labels(out / name) == read_labels(out / "a")).mean() > 0.999
    again = mr.apply(out / "model.json", study / "c", mask=study / "c/mask.nii")
    np.testing.assert_array_equal(again.labels, read_labels(out / "c"))


def test_pooled_labels_are_stable_when_subject_lacks_class(out):
    rng = np.random.default_rng(0)
    tissues = {"full": [50, 100, 100, 100, 150, 300], "lacking": [100] * 4 + [150] * 2}
    scans = {
        name: {"t1": gain * rng.normal(levels, 2, (9, 20, 6))}
        for (name, levels), gain in zip(tissues.items(), (1, 7), strict=True)
    }
    mr.batch(scans, mr.KMeans(n_clusters=4), out, pooled=True, mask="none")
    assert (read_labels(out / "full") == [1, 2, 2, 2, 3, 4]).all()
    assert (read_labels(out / "lacking") == [2, 2, 2, 2, 3, 3]).all()


def test_quantitative_maps_are_pooled_unscaled(out):
    rng = np.random.default_rng(0)
    levels = {"low": [100, 200], "high": [200, 400]}
    scans = {n: {"adc": rng.normal(v, 2, (9, 20, 2))} for n, v in levels.items()}
    mr.batch(scans, "kmeans", out, pooled=True, mask="none", adapt=False)
    assert (read_labels(out / "low") == [1, 2]).all()
    assert (read_labels(out / "high") == [2, 3]).all()


def test_command_runs_tissues_and_saved_model(study, out, head, mrclust, tmp_path):
    shutil.copy(study / "a/t1.nii", study / "a/localizer.nii")
    outcome = mrclust("batch", "tissues", study, "-o", out, "--mask", "mask.nii")
    assert (outcome.code, outcome.err) == (0, "")
    assert "CSF mL" in outcome.out
    assert compute_mean_dice(read_labels(out / "a"), head.truth * head.brain) > 0.7
    (study / "a/localizer.nii").unlink()
    model = mr.cluster(study / "a").rename(1, "=Dark").save(tmp_path / "fit")
    other = tmp_path / "other"
    outcome = mrclust(
        "batch", "apply", study, "-o", other, "--model", model, "--report"
    )
    assert outcome.code == 0
    assert "'=Dark mL" in (other / "cohort.csv").read_text()
    assert (read_labels(other / "c") == read_labels(model)).mean() > 0.999
    assert (other / "c/report.html").exists()


@pytest.mark.parametrize("pooled", [[], ["--pooled"]])
def test_command_continues_after_failed_subjects_and_exits_nonzero(
    study, out, mrclust, pooled
):
    original_bytes = (study / "a/t2.nii").read_bytes()
    (study / "a/t2.nii").write_bytes(original_bytes[:999])
    (study / "d").mkdir()
    command = ("batch", "kmeans", study, "-o", out, "--mask", "auto", *pooled)
    outcome = mrclust(*command)
    table = pd.read_csv(out / "cohort.csv")
    assert outcome.code == 1
    assert "2 of 4 subjects failed" in outcome.err
    assert list(table["status"]) == ["failed", "done", "done", "failed"]
    assert "t2.nii' is cut short" in table["error"][0]
    assert sorted(get_result_mtimes(out)) == ["b", "c"]
    (study / "a/t2.nii").write_bytes(original_bytes)
    (study / "d").rmdir()
    assert mrclust(*command).code == 0


def test_missing_channel_fails_if_pooled_and_is_outlier_otherwise(study, out):
    (study / "a/t2.nii").unlink()
    table = run_batch(study, "kmeans", out, pooled=True)
    assert list(table["error"]) == [
        "The channel 't2' is missing from 't1'.",
        "",
        "",
    ]
    table = run_batch(study, "kmeans", out)
    assert list(table["outlier reason"]) == ["other channels than most", "", ""]
    assert not (out / "model.json").exists()


def test_rerun_recomputes_only_changed_subjects(study, out):
    assert run_and_list_recomputed(out, study, "kmeans") == ["a", "b", "c"]
    table = (out / "cohort.csv").read_bytes()
    assert run_and_list_recomputed(out, study, "kmeans", jobs=1) == []
    assert (out / "cohort.csv").read_bytes() == table
    shutil.copy(study / "a/t1.nii", study / "b/t1.nii")
    (out / "c/typicality.nii.gz").unlink()
    assert run_and_list_recomputed(out, study, "kmeans") == ["b", "c"]
    masks = {"a": study / "a/mask.nii", "b": "auto", "c": "auto"}
    assert run_and_list_recomputed(out, study, "kmeans", mask=masks) == ["a"]
    assert run_and_list_recomputed(out, study, mr.KMeans(n_clusters=4)) == [
        "a",
        "b",
        "c",
    ]
    assert run_and_list_recomputed(out, study, "kmeans", pooled=True) == ["a", "b", "c"]
    assert run_and_list_recomputed(out, study, "kmeans", pooled=True) == []
    shutil.rmtree(study / "c")
    assert run_and_list_recomputed(out, study, "kmeans", pooled=True) == []
    assert run_and_list_recomputed(out, study, "kmeans", pooled=True, refit=True) == [
        "a",
        "b",
    ]
    assert run_and_list_recomputed(
        out, study, "kmeans", pooled=True, overwrite=True
    ) == ["a", "b"]


def test_user_results_and_edits_are_replaced_only_with_overwrite(study, out):
    mr.cluster(study / "a", "fcm").save(out / "a")
    assert "already holds" in run_batch(study, "kmeans", out)["error"][0]
    mr.load_result(out / "b").merge([1, 2]).save(out / "b", overwrite=True)
    table = run_batch(study, "kmeans", out)
    assert table["Class 2 mL"][1] == 0 < table["Class 2 mL"][2]
    assert "was edited" in run_batch(study, "kmeans", out, seed=1)["error"][1]
    assert mr.load_model(out / "a").method.kind == "fcm"
    assert len(mr.load_model(out / "b").classes) == 2
    assert set(run_batch(study, "kmeans", out, overwrite=True)["status"]) == {"done"}


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_batch_resumes_after_sigkill(study, out, tmp_path):
    command = [sys.executable, "-c", KILL_DURING_SECOND_SUBJECT, study, out]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert list(pd.read_csv(out / "cohort.csv")["status"][1:]) == ["pending"] * 2
    assert list(out.glob(".mrclust-*"))
    assert run_and_list_recomputed(out, study, "kmeans", pooled=True) == ["b", "c"]
    assert not list(out.rglob(".mrclust-*"))
    run_batch(study, "kmeans", tmp_path / "unbroken", pooled=True)
    for name in ("cohort.csv", "model.json", "b/labels.nii.gz"):
        assert (out / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_progress_counts_subjects_and_cancel_keeps_finished_results(study, out):
    cancel, progress_events = threading.Event(), []

    def record_progress(*state):
        progress_events.append(state)
        if state[1] == 1:
            cancel.set()

    with pytest.raises(mr.Cancelled), mr.watch(record_progress, cancel):
        run_batch(study, "kmeans", out, jobs=1)
    assert progress_events == [("Subjects", 0, 3), ("Subjects", 1, 3)]
    assert list(pd.read_csv(out / "cohort.csv")["status"]) == ["done", *["pending"] * 2]
    assert run_batch(study, "kmeans", out).attrs["resumed"] == 1


def test_subject_names_are_escaped_in_csv_and_paths(study, out, tmp_path):
    names = ["=1+1", "../escape", str(tmp_path / "rooted"), "cohort.csv", "Tête"]
    table = run_batch(dict.fromkeys(names, study / "a"), "kmeans", out)
    assert list(table["subject"]) == names
    assert sorted(tmp_path.iterdir()) == [out, study]
    assert sorted(table["folder"]) == sorted(get_result_mtimes(out))
    assert pd.read_csv(out / "cohort.csv")["subject"][0] == "'=1+1"


def test_outlier_is_flagged_with_reason(out):
    rng = np.random.default_rng(0)
    dark_counts = [20, 22, 19, 21, 50, 18]
    scans = {
        f"s{i}": {"t1": rng.normal([50] * n + [100] * (100 - n), 3, (2, 10, 100))}
        for i, n in enumerate(dark_counts)
    }
    table = mr.batch(scans, mr.KMeans(n_clusters=2), out, mask="none")
    assert list(table["outlier"]) == [n == 50 for n in dark_counts]
    assert "share of Class 1 high" in table["outlier reason"][4]


def test_modified_z_scores_match_scipy():
    from scipy.stats import median_abs_deviation

    values = np.random.default_rng(0).standard_cauchy(30)
    expected = (values - np.median(values)) / median_abs_deviation(
        values, scale="normal"
    )
    actual = compute_modified_z_scores(np.append(values, [np.nan, np.inf]), 1e-9)
    np.testing.assert_allclose(actual, [*expected, 0, 0], rtol=1e-4)
    assert not compute_modified_z_scores(np.array([1.0, 1, 99]), 1e-9).any()


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("tissues", {"pooled": True}, "Only a method"),
        ("kmeens", {}, "not a method"),
        ("kmeans", {"jobs": 0}, "jobs must be"),
        ("kmeans", {"smothing": 1}, "no option 'smothing'"),
        ("kmeans", {"pooled": True, "slices": 3}, "no option 'slices'"),
        ("kmeans", {"format": "gif"}, "no format 'gif'"),
        ("kmeans", {"maps": ["colour"]}, "no map 'colour'"),
        ("kmeans", {"mask": {"z": "head"}}, "no such subject"),
        ("kmeans", {"pooled": True, "channels": ["pd"]}, "No subject can be pooled"),
    ],
)
def test_invalid_settings_raise_before_writing(study, out, method, options, cause):
    with pytest.raises(mr.InputError, match=cause):
        run_batch(study, method, out, **options)
    assert not out.exists()


def test_structure_labels_can_be_requested_as_map(head, out):
    table = mr.batch({"a": head.volume}, "tissues", out, maps=["structure_labels"])
    assert list(table["status"]) == ["done"]
    saved = mr.load(out / "a/structure_labels.nii.gz")["structure_labels"]
    assert len(np.unique(saved)) > 3
    table = mr.batch({"a": head.volume}, "tissues", out, maps=["structure_labels"])
    assert table.attrs["resumed"] == 1


@pytest.mark.parametrize("pooled", [False, True])
def test_options_at_their_defaults_do_not_change_settings_digest(study, out, pooled):
    run_batch(study, "kmeans", out, pooled=pooled)
    options = asdict(ClusterOptions()) | {"pooled": pooled}
    assert run_and_list_recomputed(out, study, "kmeans", **options) == []


def test_lesion_columns_exist_without_lesions(head, out):
    scan = mr.Volume({**head.volume.channels, "FLAIR": head.flair}, head.volume.grid)
    table = mr.batch({"a": scan}, "tissues", out, pathology=True)
    assert table[
        ["Abnormal mL", "lesions", "lesion load (mL)"]
    ].to_numpy().tolist() == [[0] * 3]
    result = mr.load_result(out / "a")
    thalami = result.structures.query("name == 'Thalamus'").set_index("side")["mL"]
    assert table["Thalamus left mL"][0] == pytest.approx(thalami["left"])
    assert table["atlas fit"][0] == pytest.approx(result.quality.scores["atlas fit"])


def test_tissue_results_of_other_version_are_recomputed_or_flagged(study, out):
    names = [study / "a", study / "b"]
    mr.batch(names, "tissues", out, mask="mask.nii", atlas=False)
    for entry in (out / ".batch/a.json", out / ".batch/b.json"):
        entry.write_text(
            json.dumps(json.loads(entry.read_text()) | {"software_version": "0.0"})
        )
    mr.load_result(out / "a").rename(1, "Fluid").save(out / "a", overwrite=True)
    assert (
        run_and_list_recomputed(out, names, "tissues", mask="mask.nii", atlas=False)
        == []
    )
    assert run_and_list_recomputed(
        out, study, "tissues", mask="mask.nii", atlas=False
    ) == ["b", "c"]
    concerns = pd.read_csv(out / "cohort.csv")["concerns"].fillna("")
    assert list(concerns.str.contains("Another version")) == [True, False, False]
