"""Compare voxel edits with numpy and scipy operations on the whole label map."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Outline
from scipy import ndimage

import napari_mrclust as mr
from napari_mrclust.core.raster import Raster
from napari_mrclust.core.sparse import UNSET, SparseLabels
from napari_mrclust.results.findings import count_verdicts

SHAPE = (30, 90, 80)
LARGE_SPOT, SMALL_SPOT = (15, 60, 40), (10, 20, 30)
CUBE = np.ones((3, 3, 3))


def make_ball(center, radius):
    return ((np.indices(SHAPE).T - center).T ** 2).sum(axis=0) <= radius**2


@pytest.fixture(scope="module")
def arrays():
    """Two tissues side by side in an empty margin, with two bright spots."""
    rng = np.random.default_rng(0)
    second = np.indices(SHAPE)[1] >= 40
    spots = make_ball(LARGE_SPOT, 5) | make_ball(SMALL_SPOT, 3)
    a, b = 100 + 60.0 * second, 100 + 90.0 * spots
    inside = np.zeros(SHAPE, bool)
    inside[2:-2, 4:-4, 4:-4] = True
    return {
        name: ((values + rng.normal(0, 6, SHAPE)) * inside).astype(np.float32)
        for name, values in {"a": a, "b": b}.items()
    }


@pytest.fixture(scope="module")
def unedited(arrays):
    return mr.cluster(arrays, mr.KMeans(n_clusters=2))


@pytest.fixture(scope="module")
def with_spots(unedited):
    return unedited.grow(LARGE_SPOT).grow(SMALL_SPOT, 3)


def compute_labels(result):
    return np.asarray(result.labels)


@given(seed=st.integers(0, 999))
def test_sparse_labels_match_dense_array(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, 3).tolist())
    dense, parts = np.full(shape, UNSET), []
    for _ in range(3):
        flat_indices = np.flatnonzero(rng.random(shape) < 0.5)
        dense.flat[flat_indices] = values = rng.integers(0, 2, len(flat_indices))
        parts.append(SparseLabels.from_indices(shape, flat_indices, values))
    region = tuple(slice(int(rng.integers(n)), n) for n in shape)
    assert (SparseLabels.from_overlays(shape, parts)[region] == dense[region]).all()


@pytest.mark.parametrize("options", [{}, {"block": (1, 2, 2)}, {"smoothing": 1}])
def test_paint_matches_assignment_through_undo_and_redo(arrays, options):
    result = mr.cluster(arrays, mr.KMeans(n_clusters=2), **options)
    rng, states = np.random.default_rng(1), [compute_labels(result)]
    for numbers in ([1], [7], [0], [0, 2, 7, 300], [2]):
        voxels = rng.integers(0, SHAPE, (4000, 3))
        values = rng.choice(numbers, len(voxels))
        result, expected = result.paint(voxels, values), states[-1].astype(int)
        expected[tuple(voxels.T)] = values
        states.append(compute_labels(result))
        assert (states[-1] == expected)[tuple(voxels.T)].all()
        assert options or (states[-1] == expected).all()
    assert result.classes["voxels"].sum() == np.count_nonzero(states[-1])
    memberships = result.membership[:, 15].compute()
    np.testing.assert_allclose(memberships.sum(axis=0), states[-1][15] > 0, atol=1e-5)
    for state in states[-2::-1]:
        result = result.undo()
        assert (compute_labels(result) == state).all()
    assert (compute_labels(result.redo().redo()) == states[2]).all()


def test_step_has_bounding_box_and_no_op_returns_same_result(unedited):
    painted = unedited.paint([(5, 10, 10), (7, 12, 11)], 2)
    assert painted.model.steps[-1].changed_region == np.s_[5:8, 10:13, 10:12]
    assert painted.paint([(5, 10, 10)], 2) is painted
    assert unedited.erase(make_ball(LARGE_SPOT, 4)) is unedited
    assert unedited.paint([], 1) is unedited


def test_grow_covers_spot_and_erase_restores_underlying_labels(unedited, with_spots):
    spots = make_ball(LARGE_SPOT, 5) | make_ball(SMALL_SPOT, 3)
    grown = compute_labels(with_spots) == 3
    assert 2 * (grown & spots).sum() / (grown.sum() + spots.sum()) > 0.95
    assert with_spots.centers[2] == pytest.approx([160, 190], abs=4)
    stroke = make_ball((15, 60, 44), 4)
    expected = np.where(stroke, compute_labels(unedited), compute_labels(with_spots))
    assert (compute_labels(with_spots.erase(stroke)) == expected).all()
    tight, loose = (unedited.grow(LARGE_SPOT, tolerance=t) for t in (0.1, 1))
    assert 0 < (compute_labels(tight) == 3).sum() < (compute_labels(loose) == 3).sum()


def test_erasing_fitted_class_assigns_next_most_typical(arrays):
    result = mr.cluster(arrays, "gmm", strokes=make_ball(LARGE_SPOT, 2) * 3)
    assert compute_labels(result)[LARGE_SPOT] == 3
    erased = compute_labels(result.erase(make_ball(LARGE_SPOT, 7), [3]))
    assert (erased[make_ball(LARGE_SPOT, 7)] == 2).all()
    removed = compute_labels(result.remove_component(LARGE_SPOT))
    assert (removed[make_ball(LARGE_SPOT, 5)] == 2).all()
    assert removed[SMALL_SPOT] == compute_labels(result)[SMALL_SPOT]


def test_remove_component_erases_long_diagonal_path(unedited):
    path = [(3 + i // 4, 5 + i, 5 + i * 7 // 8) for i in range(80)]
    result = unedited.paint([*path, (25, 10, 70)], 9).remove_component(path[3])
    expected = compute_labels(unedited)
    expected[25, 10, 70] = 9
    assert (compute_labels(result) == expected).all()


def test_drop_islands_assigns_surrounding_class(head):
    result = mr.cluster(head.volume, mr.KMeans(n_clusters=5), mask=head.brain)
    before, min_voxels = compute_labels(result), 4
    ml = (min_voxels - 0.5) * head.volume.grid.voxel_ml
    after, islands = compute_labels(result.drop_islands([2, 4], ml)), False
    for label in (2, 4):
        parts, _ = ndimage.label(before == label, CUBE)
        islands |= (np.bincount(parts.ravel()) < min_voxels)[parts]
    assert islands.sum() > 20
    assert (after == before)[~islands].all()
    assert (after != before)[islands].mean() > 0.95
    isolated = islands & (ndimage.convolve(islands * 1, CUBE.astype(int)) == 1)
    for z, y, x in np.argwhere(isolated):
        around = before[z - 1 : z + 2, y - 1 : y + 2, x - 1 : x + 2]
        faces = around[ndimage.generate_binary_structure(3, 1)]
        votes = np.bincount(np.delete(faces, 3), minlength=2)[1:]
        assert after[z, y, x] == (votes.argmax() + 1 if votes.any() else 0)


def test_lasso_selects_polygon_and_is_replayed_by_apply(arrays, unedited):
    corners = [(150, 90), (220, 80), (230, 190), (180, 130), (140, 200)]
    points = np.column_stack([arrays["b"].ravel(), arrays["a"].ravel()])
    expected = Outline(corners).contains_points(points).reshape(SHAPE)
    result = unedited.lasso(["b", "a"], corners, name="Spots")
    assert expected.sum() > 100
    assert (np.asarray(unedited.in_lasso(["b", "a"], corners)) == expected).all()
    assert (
        compute_labels(result) == np.where(expected, 3, compute_labels(unedited))
    ).all()
    assert result.model.classes[-1].name == "Spots"
    assert (
        compute_labels(mr.apply(result.model, arrays)) == compute_labels(result)
    ).all()


def test_apply_ignores_voxel_edits(arrays, unedited, with_spots):
    model = (
        with_spots.paint([(0, 0, 0)], 1)
        .judge(SMALL_SPOT, "rejected")
        .rename(1, "A")
        .model
    )
    applied = mr.apply(model, arrays)
    assert (compute_labels(applied) == compute_labels(unedited)).all()
    assert applied.findings().empty


def test_findings_keep_verdicts_and_rejection_is_reversible(unedited, with_spots):
    table = with_spots.findings()
    assert [compute_labels(with_spots)[voxel] for voxel in table["voxel"]] == [3, 3]
    assert table["mL"].sum() == pytest.approx(
        (compute_labels(with_spots) == 3).sum() / 1000
    )
    with_spots.fidelity()
    accepted = with_spots.judge(LARGE_SPOT, "accepted")
    assert accepted.cache is with_spots.cache
    judged = accepted.judge(table["voxel"][1], "rejected")
    judged = judged.judge(SMALL_SPOT, "rejected", note="A vessel")
    listed = judged.findings()
    assert listed["verdict"].tolist() == ["accepted", "rejected"]
    assert listed["note"].tolist() == ["", "A vessel"]
    assert listed["mL"].tolist() == table["mL"].tolist()
    assert count_verdicts(judged) == {"accepted": 1, "rejected": 1}
    assert (compute_labels(judged) == compute_labels(unedited))[
        make_ball(SMALL_SPOT, 5)
    ].all()
    restored = judged.judge(SMALL_SPOT, "accepted")
    assert (compute_labels(restored) == compute_labels(with_spots)).all()
    assert restored.findings()["verdict"].tolist() == ["accepted"] * 2
    assert count_verdicts(restored.judge((15, 61, 41), "accepted"))["accepted"] == 2
    assert restored.judge(LARGE_SPOT, None).findings()["verdict"].isna().tolist()[0]


def test_anomaly_findings_are_the_bright_spots(unedited):
    table = unedited.findings("anomalies")
    assert len(table) == 2
    assert make_ball(LARGE_SPOT, 3)[table["voxel"][0]]
    assert make_ball(SMALL_SPOT, 2)[table["voxel"][1]]
    judged = unedited.judge(SMALL_SPOT, "rejected", "anomalies")
    assert judged.findings("anomalies")["verdict"].tolist()[1] == "rejected"
    assert (compute_labels(judged) == compute_labels(unedited)).all()


@pytest.mark.parametrize("format", ["nii.gz", "nrrd"])
def test_every_edit_is_saved_reopened_and_scripted(with_spots, tmp_path, format):
    result = (
        with_spots.paint([(0, 0, 0), (5, 9, 9), (5, 9, 10)], [1, 0, 8])
        .erase(make_ball((15, 60, 44), 2))
        .lasso(["a", "b"], [(80, 80), (90, 80), (90, 90)])
        .merge([8, 9])
        .drop_islands([8], 0.002)
        .remove_component((0, 0, 0))
        .judge(SMALL_SPOT, "rejected", note='it\'s "noise"')
        .judge(LARGE_SPOT, "accepted", "anomalies")
    )
    result.save(tmp_path, format=format)
    reopened = mr.load_result(tmp_path, result.volume)
    scope = {"volume": result.volume}
    exec(reopened.script(), scope)
    for other in (reopened, scope["result"]):
        assert other.model.steps == result.model.steps
        assert (compute_labels(other) == compute_labels(result)).all()
        assert other.findings().equals(result.findings())
    for _ in result.model.steps:
        result, reopened = result.undo(), reopened.undo()
        assert (compute_labels(reopened) == compute_labels(result)).all()
    without_images = mr.load_result(tmp_path)
    assert (
        without_images.judge(LARGE_SPOT, "accepted").findings()["verdict"].notna().all()
    )
    with pytest.raises(mr.InputError, match="source images are missing"):
        without_images.grow(LARGE_SPOT)
    np.savez(tmp_path / "edits.npz", nothing=0)
    with pytest.raises(mr.InputError, match=r"edits\.npz"):
        mr.load_result(tmp_path)


def test_local_edits_read_small_fraction_of_volume(arrays):
    read_fractions = []

    def make_padded_raster(array):
        large = np.pad(array, [(0, 90), (0, 200), (0, 200)])

        def read_region(region):
            read_fractions.append(large[region].size / large.size)
            return large[region]

        return Raster(read_region, large.shape, large.dtype, (1, 1, 1))

    result = mr.cluster({n: make_padded_raster(a) for n, a in arrays.items()}, "fcm")
    read_fractions.clear()
    result.grow(LARGE_SPOT).paint([SMALL_SPOT], 9).erase([SMALL_SPOT]).remove_component(
        LARGE_SPOT
    )
    assert sum(read_fractions) < 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.paint([(0, 0, 80)], 1), "no voxel"),
        (lambda r: r.paint([(0.5, 0, 0)], 1), "whole numbers"),
        (lambda r: r.paint([(1, 2, 3), (1, 2)], 1), "whole numbers"),
        (lambda r: r.paint([LARGE_SPOT], -1), "whole label"),
        (lambda r: r.paint([LARGE_SPOT], [1, 2]), "whole label"),
        (lambda r: r.paint("1,2,3:999", 1), "no voxel"),
        (lambda r: r.paint(np.ones(SHAPE, bool), 0), "no voxel"),
        (lambda r: r.erase([LARGE_SPOT], [1, 2]), "every class"),
        (lambda r: r.grow((0, 0, 0)), "outside the mask"),
        (lambda r: r.grow(LARGE_SPOT, tolerance=0), "tolerance"),
        (lambda r: r.grow(LARGE_SPOT, 0), "Give a class"),
        (lambda r: r.remove_component(LARGE_SPOT, [1]), "of class 2"),
        (lambda r: r.drop_islands(ml=1e6), "Every part"),
        (lambda r: r.lasso(["a", "c"], [(0, 0), (1, 0), (1, 1)]), "no channel 'c'"),
        (lambda r: r.lasso(["a", "b"], [(0, 0), (1, 0)]), "three corners"),
        (lambda r: r.lasso(["a", "b"], [(0, 0), (1, 0), (1, 1)]), "Hardly any"),
        (lambda r: r.judge(LARGE_SPOT, "maybe"), "verdict"),
        (lambda r: r.judge(LARGE_SPOT, "accepted"), "no finding"),
        (lambda r: r.findings("spots"), "Findings are"),
    ],
)
def test_invalid_edit_arguments_raise_input_error(unedited, call, message):
    with pytest.raises(mr.InputError, match=message):
        call(unedited)


def test_labels_digest_changes_only_with_labels(unedited):
    digest = unedited.labels_digest
    annotated = unedited.rename(1, "A").mark(3, "flagged").subsegment(0.2)
    assert annotated.labels_digest == annotated.undo().labels_digest == digest
    # These two strokes have equal bounds, and so equal steps.
    first = unedited.paint([(5, 10, 10), (5, 11, 11)], 2)
    second = unedited.paint([(5, 10, 11), (5, 11, 10)], 2)
    assert len({digest, first.labels_digest, second.labels_digest}) == 3
    assert first.undo().labels_digest != first.labels_digest
    assert first.undo().redo().labels_digest == first.labels_digest
