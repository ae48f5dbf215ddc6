"""Load files that released versions wrote. These fixtures are never regenerated."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import napari_mrclust as mr

SAVED = Path(__file__).parents[1] / "saved" / "format-1"
MODELS = sorted((SAVED / "models").glob("*.json.gz"))


@pytest.fixture(scope="module")
def volume():
    return mr.load(SAVED / "t1.nii.gz", SAVED / "t2.nii.gz")


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_format_1_model_reproduces_its_labels(path, volume, tmp_path):
    (tmp_path / "model.json").write_bytes(gzip.decompress(path.read_bytes()))
    result = mr.apply(tmp_path / "model.json", volume, mask="auto", adapt=False)
    with np.load(SAVED / "labels.npz") as stored:
        expected = stored[path.name.removesuffix(".json.gz")]
    assert (np.asarray(result.labels) == expected)[expected > 0].mean() > 0.99


def test_format_1_result_loads_completely():
    result = mr.load_result(SAVED / "result")
    metrics = json.loads((SAVED / "result" / "metrics.json").read_text())
    assert [step.kind for step in result.model.steps] == [
        "merge",
        "focus",
        "paint",
        "rename",
    ]
    assert list(result.classes.iloc[-1][:4]) == [9, "Spot", "#abcdef", 3]
    assert (result.marks[0].note, result.thresholds) == ("blurred", (0.2,))
    assert result.fidelity().mse == pytest.approx(metrics["fidelity"]["mse"])
    typicality = mr.load(SAVED / "result" / "typicality.nii.gz")["typicality"]
    assert np.allclose(result.typicality, typicality, atol=1e-4)
    assert 9 not in np.asarray(result.undo().undo().labels)


def test_format_1_codebook_loads(volume):
    book = mr.Codebook.load(SAVED / "slices.codebook")
    assert mr.recognize(book, volume, slice_index=12).best == 12


@pytest.mark.parametrize("name", ["tissues", "supervoxels"])
def test_format_2_result_loads_completely(name, tmp_path):
    directory = shutil.copytree(SAVED.with_name("format-2"), tmp_path / "study") / name
    result = mr.load_result(directory)
    metrics = json.loads((directory / "metrics.json").read_text())
    assert np.array_equal(result.labels, mr.load(directory / "labels.nii.gz")["labels"])
    assert result.fidelity().mse == pytest.approx(metrics["fidelity"]["mse"])
    typicality = mr.load(directory / "typicality.nii.gz")["typicality"]
    assert np.allclose(result.typicality, typicality, atol=1e-3)
    applied = np.asarray(mr.apply(directory, result.volume.unaligned).labels)
    assert (applied == np.asarray(result.labels))[applied > 0].mean() > 0.95


def test_format_2_tissues_keep_motion_structures_lesions_and_edits(tmp_path):
    study = shutil.copytree(SAVED.with_name("format-2"), tmp_path / "study")
    result = mr.load_result(study / "tissues")
    assert result.quality.scores["motion mm"] == pytest.approx(4, abs=0.1)
    for table in ("structures", "lesions"):
        saved = pd.read_csv(study / "tissues" / f"{table}.csv")
        assert np.allclose(getattr(result, table).mL, saved.mL, rtol=1e-3)
    assert result.findings("lesions").verdict[0] == "accepted"
    assert "with_sensitivity(0.6)" in result.script()
    before = result.undo().undo()
    assert not np.array_equal(before.labels, result.labels)
