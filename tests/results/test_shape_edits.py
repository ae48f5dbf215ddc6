"""Compare the shape edits with analytic shapes and brute-force distances."""

import numpy as np
import pytest
from helpers import save_nifti
from scipy import ndimage
from scipy.spatial import KDTree

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError

SHAPE, SPACING = (20, 30, 32), (2.0, 1.0, 1.25)
POINTS_MM = np.moveaxis(np.indices(SHAPE), 0, -1) * SPACING
RADII_MM = np.linalg.norm(POINTS_MM - (20, 15, 20), axis=-1)
BALL = RADII_MM <= 9
EDITS = {
    "interpolate_slices": {},
    "fill_holes": {},
    "smooth_label": {"radius_mm": 1.5},
    "expand_label": {"margin_mm": 2.5},
}


@pytest.fixture(scope="module")
def clustered(tmp_path_factory):
    """Class 1 at x < 16 and class 2 elsewhere."""
    path = tmp_path_factory.mktemp("shapes") / "t1.nii"
    values = np.random.default_rng(0).normal(100, 1, SHAPE).astype(np.float32)
    values[..., 16:] += 100
    save_nifti(path, values.T, np.diag([*SPACING[::-1], 1]))
    return mr.cluster(mr.load(path), mr.KMeans(n_clusters=2), mask="none")


def compute_distances_mm(mask):
    return KDTree(POINTS_MM[mask]).query(POINTS_MM)[0]


def keep_every_third_slice(mask, axis=0):
    indices = np.indices(SHAPE)[axis]
    return mask & ((indices - indices[mask].min()) % 3 == 0)


@pytest.mark.parametrize("margin_mm", [1, 2, 3.3, 40])
@pytest.mark.parametrize("over", [None, [2]])
def test_expansion_matches_brute_force_distances(clustered, margin_mm, over):
    result = clustered.paint(BALL, 3)
    expected = np.array(result.labels)
    is_paintable = np.isin(expected, over or [1, 2])
    expected[(compute_distances_mm(BALL) <= margin_mm) & is_paintable] = 3
    expanded = result.expand_label(3, margin_mm, over=over)
    np.testing.assert_array_equal(expanded.labels, expected)


def test_shrinking_restores_underlying_classes(clustered):
    shrunk = clustered.paint(BALL, 3).expand_label(3, -3)
    expected = np.where(compute_distances_mm(~BALL) > 3, 3, clustered.labels)
    np.testing.assert_array_equal(shrunk.labels, expected)


def test_shrinking_fitted_class_assigns_nearest_class(clustered):
    expected = np.array(clustered.labels)
    expected[..., 14:16] = 2
    np.testing.assert_array_equal(clustered.expand_label(1, -2.5).labels, expected)


def test_shrinking_next_to_background_assigns_zero(clustered):
    shrunk = clustered.with_labels(BALL.astype(np.uint8)).expand_label(1, -3)
    np.testing.assert_array_equal(shrunk.labels, compute_distances_mm(~BALL) > 3)


def test_shrinking_nested_class_assigns_enclosing_class(clustered):
    result = clustered.paint(BALL, 3).paint(RADII_MM <= 6, 4).expand_label(4, -2)
    np.testing.assert_array_equal(np.asarray(result.labels) >= 3, BALL)


def test_expansion_over_zero_extends_mask(clustered):
    labels = np.array(clustered.labels) * BALL
    expanded = clustered.with_labels(labels).expand_label(1, 3, over=[0])
    labels[(compute_distances_mm(labels == 1) <= 3) & ~BALL] = 1
    np.testing.assert_array_equal(expanded.labels, labels)


@pytest.mark.parametrize("axis", range(3))
def test_interpolation_detects_axis_and_recovers_ball(clustered, axis):
    drawn = keep_every_third_slice(BALL, axis)
    result = clustered.paint(drawn, 3).interpolate_slices(3)
    actual, indices = np.asarray(result.labels) == 3, np.indices(SHAPE)[axis]
    expected = BALL & (indices <= indices[drawn].max())
    assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.92
    np.testing.assert_array_equal(actual & np.isin(indices, indices[drawn]), drawn)


@pytest.mark.parametrize("select", [np.asarray, keep_every_third_slice])
def test_fill_holes_fills_cavity_and_isolated_outlines(clustered, select):
    filled = clustered.paint(select(BALL) & (RADII_MM > 5), 3).fill_holes(3)
    np.testing.assert_array_equal(filled.labels == 3, select(BALL))


def test_smoothing_matches_whole_volume_filter(clustered):
    rough = RADII_MM + np.random.default_rng(1).normal(0, 1, SHAPE) <= 6
    actual = np.asarray(clustered.paint(rough, 3).smooth_label(3, 1.5).labels) == 3
    blurred = ndimage.gaussian_filter(rough.astype(float), 1.5 / np.array(SPACING))
    assert actual.sum() == rough.sum()
    assert blurred[actual].min() >= blurred[~actual].max() - 1e-6
    assert (actual != (RADII_MM <= 6)).sum() < (rough != (RADII_MM <= 6)).sum() / 2


def test_edit_without_changes_returns_same_result(clustered):
    result = clustered.paint(BALL, 3).paint([(1, 1, 1), (1, 1, 4)], 4)
    assert result.fill_holes(3) is result
    assert result.fill_holes(4) is result
    assert result.interpolate_slices(3) is result
    assert result.expand_label(3, 0) is result
    assert result.paint(BALL, 1, over=[0]) is result


def test_paint_over_changes_only_listed_classes(clustered):
    result, namespace = clustered.paint(BALL, 3, over=[2]), {}
    expected = np.array(clustered.labels)
    expected[BALL & (expected == 2)] = 3
    np.testing.assert_array_equal(result.labels, expected)
    exec(result.script(), namespace)
    np.testing.assert_array_equal(namespace["result"].labels, expected)


@pytest.mark.parametrize("name", EDITS)
def test_edit_is_saved_scripted_and_undone(clustered, name, tmp_path):
    before = clustered.paint(keep_every_third_slice(BALL) & (RADII_MM > 5), 3)
    after, namespace = getattr(before, name)(3, **EDITS[name], over=[1]), {}
    assert not np.array_equal(after.labels, before.labels)
    reopened = mr.load_result(after.save(tmp_path / "out"))
    assert f"result.{name}(3, " in reopened.script()
    exec(reopened.script(), namespace)
    for result in (reopened, namespace["result"], reopened.undo().redo()):
        np.testing.assert_array_equal(result.labels, after.labels)
    np.testing.assert_array_equal(reopened.undo().labels, before.labels)


@pytest.mark.parametrize("name", EDITS)
def test_invalid_label_or_over_raises(clustered, name):
    edit = getattr(clustered.paint(BALL, 3).paint(BALL, 1), name)
    with pytest.raises(InputError, match="label 3 has no voxels"):
        edit(3, **EDITS[name])
    for label in (0, 9, 1.5, "1", None, [1]):
        with pytest.raises(InputError, match="label must be one of"):
            edit(label, **EDITS[name])
    for over in ([9], [], "all", [None]):
        with pytest.raises(InputError, match="over must list"):
            edit(1, **EDITS[name], over=over)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("smooth_label", 0, "radius_mm"),
        ("smooth_label", np.inf, "radius_mm"),
        ("expand_label", np.nan, "margin_mm"),
        ("expand_label", "wide", "margin_mm"),
        ("expand_label", -5, "remove every voxel"),
        ("interpolate_slices", 3, "axis"),
        ("interpolate_slices", None, "only in slice 10"),
        ("interpolate_slices", "axial", "only in slice 10"),
    ],
)
def test_invalid_size_or_axis_raises(clustered, name, value, message):
    result = clustered.paint(BALL & (np.indices(SHAPE)[0] == 10), 3)
    with pytest.raises(InputError, match=message):
        getattr(result, name)(3, value)


def test_imported_label_expands_into_and_shrinks_to_background(clustered):
    imported = mr.import_labels(clustered.volume, BALL.astype(np.uint8) * 7)
    expanded, expected = imported.expand_label(7, 2), compute_distances_mm(BALL) <= 2
    np.testing.assert_array_equal(expanded.labels, 7 * expected)
    np.testing.assert_array_equal(
        expanded.expand_label(7, -4).labels, 7 * (compute_distances_mm(~expected) > 4)
    )
