"""Merge, focus and relabel classes; probe, compare and rank the results."""

import numpy as np
import pytest
from helpers import compute_mean_dice

import napari_mrclust as mr
from napari_mrclust.results import review


@pytest.fixture(scope="module")
def six_classes(head):
    return mr.cluster(head.volume, mr.FuzzyCMeans(n_clusters=6), mask=head.brain)


def compute_labels(result):
    return np.asarray(result.labels)


def assert_consistent(result):
    label_map, table = compute_labels(result), result.classes
    assert list(table["voxels"]) == [
        (label_map == label).sum() for label in table["label"]
    ]
    assert table["voxels"].sum() == (label_map > 0).sum()
    assert np.allclose(
        np.asarray(result.membership).sum(axis=0), label_map > 0, atol=1e-5
    )
    assert result.typicalities.shape[0] == len(table)
    rows = np.searchsorted(table["label"], label_map[label_map > 0])
    assert np.allclose(
        np.asarray(result.quantized)[:, label_map > 0], result.centers[rows].T
    )


def test_merge_combines_voxels_memberships_and_centers(six_classes):
    merged = six_classes.merge([2, 5], "Both")
    assert np.array_equal(
        compute_labels(merged),
        np.where(compute_labels(six_classes) == 5, 2, compute_labels(six_classes)),
    )
    assert list(merged.classes["name"])[:3] == ["Class 1", "Both", "Class 3"]
    assert np.allclose(
        merged.membership[1],
        six_classes.membership[1] + six_classes.membership[4],
        atol=1e-6,
    )
    sizes = six_classes.classes["voxels"][[1, 4]]
    assert merged.centers[1] == pytest.approx(
        np.average(six_classes.centers[[1, 4]], 0, sizes), rel=0.01
    )
    assert_consistent(merged)


def test_suggested_merges_recover_tissues_from_over_clustering(six_classes, head):
    result = six_classes
    while len(result.centers) > 3:
        result = result.merge(result.suggest_merges()[0])
    assert compute_mean_dice(result.labels, head.truth) > 0.85


def test_focus_reclusters_only_selected_classes(head):
    three = mr.cluster(head.volume, mask=head.brain)
    focused = three.merge([1, 2]).focus([1], mr.KMeans(n_clusters=2))
    assert np.array_equal(compute_labels(focused) == 3, compute_labels(three) == 3)
    assert (compute_labels(focused) == compute_labels(three)).mean() > 0.995
    assert_consistent(focused)


def test_focus_in_region_is_local_and_not_replayed_by_apply(six_classes, head):
    region = np.zeros(head.brain.shape, bool)
    region[15:30, :, :20] = True
    focused = six_classes.focus([3], mr.KMeans(n_clusters=2), region=region)
    changed = compute_labels(focused) != compute_labels(six_classes)
    assert np.array_equal(changed, region & (compute_labels(six_classes) == 3))
    assert set(compute_labels(focused)[changed]) == {7, 8}
    assert_consistent(focused)
    replayed = mr.apply(focused.merge([1, 2]), head.volume, mask=head.brain)
    assert np.array_equal(
        compute_labels(replayed), compute_labels(six_classes.merge([1, 2]))
    )
    assert "drawn" in replayed.notes[-1]


def test_focus_initializes_from_strokes(head):
    three = mr.cluster(head.volume, mask=head.brain)
    prototypes = np.where(
        (compute_labels(three) == 1) & (np.asarray(three.typicality) > 0.8), 40, 0
    )
    focused = three.merge([1, 2]).focus(
        [1], mr.FuzzyCMeans(n_clusters=2), strokes=prototypes
    )
    assert (compute_labels(focused)[compute_labels(three) == 1] == 40).mean() > 0.97


def test_steps_replay_from_saved_model_and_can_be_undone(six_classes, head, tmp_path):
    refined = (
        six_classes.merge([1, 2], into=300)
        .focus([6], mr.KMeans(n_clusters=2))
        .rename(300, "Big", "#123456")
    )
    applied = mr.apply(refined.save(tmp_path / "out"), head.volume, mask=head.brain)
    assert compute_labels(applied).dtype == np.uint16
    assert np.array_equal(compute_labels(applied), compute_labels(refined))
    assert list(applied.classes.iloc[-1][:3]) == [300, "Big", "#123456"]
    assert np.array_equal(
        compute_labels(refined.undo().undo().undo()), compute_labels(six_classes)
    )
    with pytest.raises(mr.InputError, match="no step"):
        six_classes.undo()


def test_with_labels_relabels_removes_and_adds_voxels(six_classes, head):
    edited = compute_labels(six_classes)
    edited[20, 20:25], edited[22, 20:25, 15], edited[24, 20:24, 10:14] = 0, 9, 2
    edited[0, 0, 0] = 1
    result = six_classes.with_labels(edited)
    assert np.array_equal(compute_labels(result), edited)
    assert result.centers[-1] == pytest.approx(
        [c[edited == 9].mean() for c in head.volume.channels.values()], rel=1e-5
    )
    assert result.fidelity().me > six_classes.fidelity().me
    assert_consistent(result)
    assert_consistent(result.merge([2, 9]))
    assert np.array_equal(compute_labels(result.undo()), compute_labels(six_classes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.merge([1, 9]), "among the classes"),
        (lambda r: r.rename(1, color="red"), "color"),
        (lambda r: r.with_labels(np.zeros(r.volume.shape)), "empty"),
        (lambda r: r.with_labels(-np.ones(r.volume.shape)), "whole numbers"),
        (lambda r: r.focus([1], region=np.zeros(r.volume.shape)), "no voxel"),
        (lambda r: r.mark(99, "flagged"), "no slice 99"),
        (lambda r: r.mark(9, "odd"), "status"),
        (lambda r: r.subsegment(2), "from 0 to 1"),
    ],
)
def test_invalid_edit_arguments_raise_input_error(six_classes, call, message):
    with pytest.raises(mr.InputError, match=message):
        call(six_classes)


def test_probe_matches_maps(six_classes, head):
    info = review.probe(six_classes, (22, 30, 14))
    assert info.values["T1"] == head.volume["T1"][22, 30, 14]
    assert info.found.label == compute_labels(six_classes)[22, 30, 14]
    assert list(info.membership.values()) == pytest.approx(
        np.asarray(six_classes.membership)[:, 22, 30, 14]
    )
    assert info.typicality == pytest.approx(
        np.asarray(six_classes.typicality)[22, 30, 14]
    )
    assert review.probe(six_classes, (0, 0, 0)).found is None


def test_disagreement_is_invariant_to_label_values(six_classes):
    edited = compute_labels(six_classes)
    edited[22, 30, 14] = edited[22, 30, 14] % 6 + 1
    renumbered = six_classes.with_labels(edited).merge([1], into=50)
    assert np.argwhere(
        np.asarray(review.disagreement(six_classes, renumbered))
    ).tolist() == [[22, 30, 14]]
    assert not np.asarray(
        review.disagreement(six_classes.merge([1, 2]), six_classes)
    ).any()


def test_worst_slices_ranks_other_columns_by_value(six_classes):
    table = six_classes.slices()
    table = table[table["voxels"] > 0.05 * table["voxels"].max()]
    assert review.worst_slices(six_classes, "me")[0] == table["me"].idxmax()
    assert review.worst_slices(six_classes, "ici")[0] == table["ici"].idxmin()
