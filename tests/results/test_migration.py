"""Migrate format 1 directories, which stored calls and priors differently."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import napari_mrclust as mr

SAVED = Path(__file__).parents[1] / "saved"
HISTORIES = SAVED / "format-1-histories"
DIRECTORIES = [
    SAVED / "format-1" / "result",
    HISTORIES / "applied",
    HISTORIES / "tissues",
]


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_migrated_result_keeps_maps_and_history_when_saved(directory, tmp_path):
    old = mr.load_result(directory)
    new = mr.load_result(old.save(tmp_path / "again"))
    assert new.history == old.history
    for name in ("labels", "typicality"):
        stored = mr.load(directory / f"{name}.nii.gz")[name]
        assert np.allclose(getattr(new, name), stored, atol=1e-4)
    assert new.fidelity().mse == old.fidelity().mse


def test_steps_migrate_to_history_calls():
    history = mr.load_result(DIRECTORIES[0]).history
    assert (history.verb.function, history.verb.bias_correction) == ("cluster", True)
    calls = [edit.function for edit in history.edits]
    assert calls == ["merge", "focus", "with_labels", "rename"]


def test_script_reproduces_applied_model_with_priors_and_undo():
    result = mr.load_result(HISTORIES / "applied")
    scan = result.segmentation.scan
    assert (len(scan.priors), scan.drawings) == (3, {})
    names = {f"priors_{i}": prior for i, prior in enumerate(scan.priors, 1)}
    exec(
        result.script().replace("'/study/fitted'", repr(str(HISTORIES / "fitted"))),
        names,
    )
    assert np.array_equal(names["result"].labels, result.labels)
    assert list(names["result"].classes["name"]) == ["Dark", "Class 3"]


def test_migrated_tissue_model_sets_names_tissues():
    assert mr.load_model(HISTORIES / "tissues").names_tissues
    assert mr.load_model(HISTORIES / "tissues").mask == "brain"
    assert not mr.load_model(HISTORIES / "fitted").names_tissues


def test_damaged_record_error_names_file(tmp_path):
    directory = shutil.copytree(HISTORIES / "applied", tmp_path / "applied")
    text = (directory / "result.json").read_text()
    (directory / "result.json").write_text(text.replace('"origins"', '"other"'))
    with pytest.raises(mr.InputError, match=r"result\.json' is damaged"):
        mr.load_result(directory)


def test_script_warns_if_labels_are_not_reproducible(head):
    assert "other labels" in mr.load_result(HISTORIES / "tissues").script()
    assert "other labels" not in mr.load_result(HISTORIES / "applied").script()
    new = mr.segment_tissues(head.volume, head.brain, atlas=False)
    assert "other labels" not in new.script()
