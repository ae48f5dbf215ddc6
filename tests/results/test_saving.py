"""Save results, reopen them and reproduce them from their scripts."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti

import napari_mrclust as mr
from napari_mrclust.core.raster import Raster

SPECIAL_NAMES = ["=1+1", "<b>T1</b>", 'it\'s "T2"\nTête']


@pytest.fixture
def scans(head_directory, tmp_path):
    return Path(shutil.copytree(head_directory, tmp_path / "study" / "scans"))


@pytest.fixture
def reviewed(scans):
    """A result with a merge, a focus, edited labels, a name, thresholds and marks."""
    files = [scans / f"{name}.nii.gz" for name in ("pd", "t1", "t2")]
    result = mr.cluster(
        files,
        mr.FuzzyCMeans(n_clusters=4),
        mask=scans / "brain.nii.gz",
        bias_correction=True,
    )
    result = result.merge([1, 2], SPECIAL_NAMES[0]).focus(
        [4], "kmeans", region=scans / "brain.nii.gz"
    )
    edited = np.asarray(result.labels)
    edited[20, 20:25], edited[22, 20:25, 15] = 0, 9
    path = save_nifti(scans / "edited.nii.gz", edited.T, result.volume.grid.affine)
    result = (
        result.with_labels(path).rename(9, SPECIAL_NAMES[2], "#abcdef").subsegment(0.2)
    )
    return result.mark(20, "flagged", SPECIAL_NAMES[0]).mark(7, "accepted", axis=2)


def assert_same(
    first, second, maps=("labels", "quantized", "typicality", "subsegments")
):
    for name in maps:
        assert np.array_equal(getattr(first, name), getattr(second, name)), name
    assert first.classes.equals(second.classes)
    assert first.slices(2).equals(second.slices(2))
    assert (first.marks, first.thresholds) == (second.marks, second.thresholds)


def test_saved_files_are_readable_by_other_tools(head_files, tmp_path):
    result = mr.cluster(head_files, seed=5)
    out = result.save(tmp_path / "out", maps=["membership"])
    source, saved = nib.load(head_files[0]), nib.load(out / "labels.nii.gz")
    assert np.array_equal(saved.affine, source.affine)
    assert np.array_equal(np.asarray(saved.dataobj), np.asarray(result.labels).T)
    for name in ("quantized", "membership", "typicality"):
        assert np.array_equal(
            nib.load(out / f"{name}.nii.gz").dataobj,
            np.asarray(getattr(result, name)).T,
        )
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["fidelity"]["mse"] == result.fidelity().mse
    assert metrics["sicm"]["ici"] == result.sicm().ici
    document = json.loads((out / "model.json").read_text())
    assert document["format_version"] == 3
    assert (document["model"]["seed"], document["model"]["channels"]) == (
        5,
        ["pd", "t1", "t2"],
    )
    assert (out / "labels.txt").read_text().splitlines()[
        1
    ] == '1 0 114 178 1 1 1 "Class 1"'
    assert (out / "labels.ctbl").read_text().splitlines()[
        1
    ] == "1 Class_1 0 114 178 255"
    with (out / "slices.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert float(rows[20]["rmse"]) == pytest.approx(
        result.fidelity().per_slice["rmse"][20]
    )


@pytest.mark.parametrize("format", ["nii.gz", "nii", "nrrd", "ome.zarr"])
def test_result_round_trips_and_overwrites_own_directory(reviewed, tmp_path, format):
    reopened = mr.load_result(reviewed.save(tmp_path / "out", format=format))
    assert_same(
        reopened,
        reviewed,
        ("labels", "membership", "corrected", "subsegments", "residual"),
    )
    assert np.array_equal(reopened.undo().undo().labels, reviewed.undo().undo().labels)
    reopened.save(tmp_path / "out", format=format, overwrite=True)
    assert_same(reopened, reviewed)
    assert_same(mr.load_result(tmp_path / "out"), reviewed)


def test_sources_are_found_after_moving_with_result(reviewed, tmp_path):
    reviewed.save(tmp_path / "study" / "out")
    (tmp_path / "study").rename(tmp_path / "moved")
    assert_same(mr.load_result(tmp_path / "moved" / "out"), reviewed, ["membership"])


def test_result_without_sources_loads_and_saves(reviewed, scans, tmp_path):
    out = reviewed.save(tmp_path / "out")
    shutil.copy(scans / "flair.nii.gz", scans / "t2.nii.gz")
    reopened = mr.load_result(out)
    assert_same(reopened, reviewed)
    assert_same(mr.load_result(reopened.save(tmp_path / "copy")), reviewed)
    with pytest.raises(
        mr.InputError, match="source images are missing or have changed"
    ):
        reopened.membership.compute()
    with pytest.raises(
        mr.InputError, match="source images are missing or have changed"
    ):
        reopened.merge([1, 3])
    assert_same(
        mr.load_result(tmp_path / "copy", reviewed.volume), reviewed, ["membership"]
    )


def test_external_label_edit_is_applied_on_load(head_files, tmp_path):
    out = mr.cluster(head_files).save(tmp_path / "out")
    image = nib.load(out / "labels.nii.gz")
    edited = np.asarray(image.dataobj)
    edited[20, 20, 20:23] = 4
    save_nifti(out / "labels.nii.gz", edited, image.affine)
    assert mr.load_result(out).classes["voxels"].iloc[-1] == 3


def test_save_requires_overwrite_and_never_replaces_inputs(head_files, scans):
    result = mr.cluster(
        head_files, mask=shutil.copy(scans / "brain.nii.gz", scans / "labels.nii.gz")
    )
    before = {path: path.read_bytes() for path in scans.iterdir()}
    with pytest.raises(mr.InputError, match="already holds 'labels"):
        result.save(scans)
    with pytest.raises(mr.InputError, match="is an input"):
        result.save(scans, overwrite=True)
    assert {path: path.read_bytes() for path in scans.iterdir()} == before


def test_overwriting_leaves_no_stale_map_and_keeps_other_files(head_files, tmp_path):
    out = mr.cluster(head_files).save(tmp_path / "out", maps=["residual"])
    (out / "mine.txt").write_text("kept")
    mr.cluster(head_files, "fcm").save(out, overwrite=True)
    assert not (out / "residual.nii.gz").exists()
    assert (out / "mine.txt").read_text() == "kept"


def test_special_characters_in_names_are_escaped_in_tables(head, tmp_path):
    volume = replace(
        head.volume,
        channels=dict(zip(SPECIAL_NAMES, head.volume.channels.values(), strict=True)),
    )
    out = (
        mr.cluster(volume)
        .rename(1, SPECIAL_NAMES[0])
        .rename(2, SPECIAL_NAMES[2])
        .save(tmp_path / "out")
    )
    with (out / "classes.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows[:2]] == [
        f"'{SPECIAL_NAMES[0]}",
        SPECIAL_NAMES[2],
    ]
    assert f"centre {SPECIAL_NAMES[1]}" in rows[0]
    assert len((out / "labels.txt").read_text().splitlines()) == 4


def test_script_reproduces_result(reviewed):
    names = {}
    exec(reviewed.script(), names)
    assert_same(names["result"], reviewed)


def test_script_reproduces_applied_and_tissue_results(
    reviewed, head_files, scans, tmp_path
):
    applied = (
        mr.apply(reviewed.undo().undo().save(tmp_path / "out"), head_files)
        .undo()
        .merge([1, 3])
    )
    tissues = mr.segment_tissues(
        head_files, scans / "brain.nii.gz", pathology=True
    ).merge([2, 3])
    for result in (applied, tissues):
        names = {}
        exec(result.script(), names)
        assert_same(names["result"], result, ["labels"])


def modify_model_json(path, change):
    document = json.loads(path.read_text())
    change(document, document["model"])
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, m: d.update(format_version=99), "format version 99"),
        (lambda d, m: d.pop("format_version"), "damaged"),
        (lambda d, m: d.update(model=[1]), "damaged"),
        (lambda d, m: m["pipeline"]["stages"].append({}), "damaged"),
        (lambda d, m: m["fit"]["rule"]["centers"].pop(), "damaged"),
        (
            lambda d, m: [row.pop() for row in m["fit"]["rule"]["centers"]],
            "do not agree",
        ),
        (lambda d, m: m["fit"]["rule"].update(spread=["a", 1, 2]), "damaged"),
        (lambda d, m: m["scaling"].update(used=[0, 1, 7]), "do not match"),
        (lambda d, m: m["method"].update(kind="os.system"), "not a known method"),
        (lambda d, m: m["fit"].update(rule={"centers": [[1]]}), "damaged"),
    ],
)
def test_damaged_or_newer_model_error_names_file(head, tmp_path, change, message):
    path = mr.cluster(head.volume).save(tmp_path / "out") / "model.json"
    modify_model_json(path, change)
    with pytest.raises(mr.InputError, match=rf"model\.json.*{message}"):
        mr.load_model(path)


@pytest.mark.parametrize(
    "content", [b"", b"\x80\x04pickle", b"[" * 100_000, b'{"format_version": 1']
)
def test_load_model_rejects_non_model_files(tmp_path, content):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(mr.InputError, match=r"m\.json' is damaged or not a model"):
        mr.load_model(tmp_path / "m.json")


@pytest.mark.parametrize("format", ["nii.gz", "ome.zarr"])
def test_spilled_labels_give_identical_save(reviewed, tmp_path, monkeypatch, format):
    monkeypatch.setattr("napari_mrclust.core.memory.MAX_IN_MEMORY_MAP_BYTES", 0)
    directory = reviewed.save(tmp_path / "results" / "out", format=format)
    assert_same(
        mr.load_result(directory), reviewed.with_segmentation(reviewed.segmentation)
    )
    written = mr.load(directory / f"quantized.{format}").channels.values()
    assert np.array_equal(list(map(np.asarray, written)), reviewed.quantized)
    assert not list(tmp_path.rglob("*.raw"))


def test_saving_reads_a_large_source_once(head, tmp_path, monkeypatch):
    monkeypatch.setattr("napari_mrclust.core.memory.MAX_IN_MEMORY_MAP_BYTES", 0)
    image, voxels = np.asarray(head.volume["T1"]), []

    def read_region(region):
        voxels.append(image[region].size)
        return image[region]

    source = Raster(read_region, image.shape, image.dtype, (8, 8, 8))
    result = mr.cluster(mr.Volume.from_arrays({"T1": source}))
    voxels.clear()
    result.save(tmp_path / "out")
    assert sum(voxels) == image.size


def test_saved_brain_mask_does_not_replace_user_mask(
    head_files, head_directory, tmp_path
):
    user_mask = (head_directory / "truth.nii.gz").read_bytes()
    (tmp_path / "mask.nii.gz").write_bytes(user_mask)
    result = mr.cluster(head_files[1], mask="brain")
    result.save(tmp_path)
    mr.load_result(tmp_path).save(tmp_path, overwrite=True)
    assert (tmp_path / "mask.nii.gz").read_bytes() == user_mask
    saved_mask = mr.load(tmp_path / "result_mask.nii.gz")["result_mask"]
    assert np.array_equal(saved_mask, np.asarray(result.labels) > 0)
