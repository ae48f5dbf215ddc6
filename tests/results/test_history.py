import numpy as np
import pytest

import napari_mrclust as mr


@pytest.fixture(scope="module")
def four_class_result(head_files):
    return mr.cluster(head_files, mr.KMeans(n_clusters=4))


def test_redo_reverts_undo_and_keeps_later_marks(four_class_result):
    edited = four_class_result.merge([1, 2]).rename(1, "Dark")
    back = edited.undo().undo().mark(3, "flagged")
    assert back.history == four_class_result.history
    again = back.redo().redo()
    assert again.history == edited.history
    assert np.array_equal(again.labels, edited.labels)
    assert again.marks == back.marks


def test_edit_after_undo_clears_redo_stack(four_class_result):
    with pytest.raises(mr.InputError, match="no step to redo"):
        four_class_result.merge([1, 2]).undo().rename(1, "Dark").redo()


def test_steps_of_applied_model_are_not_user_edits(four_class_result, head_files):
    applied = mr.apply(four_class_result.merge([1, 2]).merge([3, 4]), head_files)
    assert applied.history.edits == ()
    edited = applied.undo().rename(1, "Dark").undo().undo().merge([2, 3])
    assert [edit.function for edit in edited.history.edits] == ["undo", "undo", "merge"]
