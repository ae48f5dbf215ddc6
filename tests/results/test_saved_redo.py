"""The redo stack survives saving and reopening."""

import shutil

import numpy as np
import pytest

import napari_mrclust as mr


@pytest.fixture
def states(head_files, tmp_path):
    """Results after 0, 1, 2... edits, with each kind of drawing."""
    (tmp_path / "scans").mkdir()
    files = [shutil.copy(path, tmp_path / "scans") for path in head_files]
    first = mr.cluster(files, mr.KMeans(n_clusters=4))
    region = np.asarray(first.labels) > 0
    region[:20] = False
    states = [first, first.rename(1, "Fluid")]
    states.append(states[-1].paint([(20, 20, 20), (20, 21, 20)], 9))
    states.append(states[-1].focus([2], mr.KMeans(n_clusters=2), region=region))
    states.append(states[-1].with_labels(np.where(region, states[-1].labels, 0)))
    return [*states, states[-1].merge([1, 3])]


def undo_steps(result, count):
    for _ in range(count):
        result = result.undo()
    return result


def assert_same_state(actual, expected):
    np.testing.assert_array_equal(actual.labels, expected.labels)
    assert actual.classes.equals(expected.classes)
    assert actual.history == expected.history


@pytest.mark.parametrize("undo_count", [1, 3, 5])
def test_redo_after_reopening_restores_every_state(states, tmp_path, undo_count):
    directory = undo_steps(states[-1], undo_count).save(tmp_path / "out")
    mr.load_result(directory).save(directory, overwrite=True)
    result = mr.load_result(directory)
    assert_same_state(result, states[-1 - undo_count])
    for expected in states[-undo_count:]:
        result = result.redo()
        assert_same_state(result, expected)
    assert result.undone is None
    result.save(directory, overwrite=True)
    assert_same_state(undo_steps(mr.load_result(directory), 5), states[0])


def test_new_edit_discards_saved_redo_stack(states, tmp_path):
    directory = undo_steps(states[-1], 5).save(tmp_path / "out")
    mr.load_result(directory).merge([1, 2]).save(directory, overwrite=True)
    assert mr.load_result(directory).undone is None
    assert not (directory / "drawings").exists()


def test_redo_stack_survives_save_without_sources(states, tmp_path):
    directory = undo_steps(states[-1], 5).save(tmp_path / "out")
    (tmp_path / "scans").rename(tmp_path / "moved")
    renamed = mr.load_result(directory).redo()
    with pytest.raises(mr.InputError, match="source images are missing"):
        renamed.redo()
    renamed.save(directory, overwrite=True)
    (tmp_path / "moved").rename(tmp_path / "scans")
    assert_same_state(mr.load_result(directory).redo().redo().redo(), states[4])


def test_redo_restores_step_of_applied_model(states, head_files, tmp_path):
    applied = mr.apply(states[1].merge([1, 2]).save(tmp_path / "model"), head_files)
    directory = undo_steps(applied.rename(3, "A"), 3).save(tmp_path / "out")
    assert_same_state(mr.load_result(directory).redo().redo(), applied)
