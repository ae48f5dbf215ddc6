import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import average_precision_score

import napari_mrclust as mr
from napari_mrclust.engine import tiles
from napari_mrclust.model import anomaly

SHAPE = (44, 48, 60)
Z, Y, X = np.indices(SHAPE)
LESION = (Z - 28) ** 2 + (Y - 24) ** 2 + (X - 14) ** 2 <= 16
INSIDE = np.pad(np.ones(np.subtract(SHAPE, 6), bool), 3)
MIXED = INSIDE & (abs(X - 30) < 3)
RIM = INSIDE & ~ndimage.binary_erosion(INSIDE)


@pytest.fixture(scope="module")
def scan():
    """Two tissues that blend, a faint lesion, lone bright voxels and a bright rim."""
    rng = np.random.default_rng(0)
    a = 100 + 100 * np.clip((X - 26) / 8, 0, 1)
    b = 300 - a + 30 * LESION + 50 * RIM + 50 * (rng.random(SHAPE) < 0.003)
    return [(c + rng.normal(0, 8, SHAPE)) * INSIDE for c in (a, b)]


@pytest.fixture(scope="module")
def result(scan):
    return mr.cluster(scan, mr.FuzzyCMeans(n_clusters=2))


def test_lesion_scores_high_but_mixtures_outliers_and_mask_edge_do_not(result):
    scores, atypicality = np.asarray(result.anomaly), 1 - np.asarray(result.typicality)
    assert average_precision_score(LESION[INSIDE], scores[INSIDE]) > 0.9
    assert average_precision_score(LESION[INSIDE], atypicality[INSIDE]) < 0.1
    assert max(scores[MIXED].max(), scores[RIM].max()) < anomaly.ANOMALY_THRESHOLD
    assert not scores[~INSIDE].any()


def test_anomaly_matches_scipy_reference(scan, result):
    x = result.model.scaling.to_features(scan).astype(float)
    centers = np.array([c.center for c in result.model.classes])
    own_centers = np.moveaxis(centers[np.asarray(result.labels).astype(int) - 1], -1, 0)
    offsets = []
    for other in (*centers, np.zeros(2)):
        line = other[:, None, None, None] - own_centers
        mix = ((x - own_centers) * line).sum(0) / ((line**2).sum(0) + 1e-20)
        offsets.append(x - own_centers - mix.clip(0, 1) * line)
    best = (np.array(offsets) ** 2).sum(1).argmin(0)
    spread = result.model.fit.rule.spread[np.asarray(result.labels).astype(int) - 1]
    scaled = np.choose(best, offsets) / np.sqrt(spread) * INSIDE
    pooled = ndimage.gaussian_filter(scaled, (0, 1, 1, 1), truncate=2, mode="nearest")
    depth = 2 * ndimage.uniform_filter(INSIDE * 1.0, 15, mode="nearest") - 1
    odds = (pooled**2).sum(0) * depth.clip(min=0) ** 2 * INSIDE
    np.testing.assert_allclose(result.anomaly, odds / (1 + odds), atol=2e-3)


def test_pure_fluid_beyond_the_centre_of_its_class_is_no_anomaly():
    fluid = np.clip((24 - X) / 18, 0, 1)
    tissue = np.array([[300, 260], [400, 320]])[:, (X > 42) * 1]
    mixed = tissue + fluid * (np.array([20, 900])[:, None, None, None] - tissue)
    noisy = mixed + np.random.default_rng(0).normal(0, 8, mixed.shape)
    result = mr.cluster(
        noisy, mask="none", strokes=(X == 6) + 2 * (X == 30) + 3 * (X == 50)
    )
    assert np.asarray(result.typicality)[X < 6].mean() < 0.75
    assert np.asarray(result.anomaly)[X < 6].max() < 0.1


@pytest.mark.parametrize("options", [{}, {"smoothing": 1, "block": (1, 2, 2)}])
def test_anomaly_is_independent_of_box_size(scan, options, monkeypatch):
    volume = mr.Volume.from_arrays(scan, (3, 0.6, 0.6))
    result = mr.cluster(volume, "gmm", **options)
    whole = np.asarray(result.anomaly)
    assert (result.anomaly[:, 1].compute() == whole[:, 1]).all()
    assert (result.anomaly[..., 30].compute() == whole[..., 30]).all()
    monkeypatch.setattr(tiles, "TILE_VALUES", 9000)
    monkeypatch.setattr(anomaly, "_BOX_VALUES", 1)
    assert (np.asarray(result.merge([1, 2]).anomaly) == whole).all()


@pytest.mark.parametrize("shape", [(1, 1, 40), (1, 30, 40), (2, 2, 2)])
def test_flat_and_tiny_volumes(shape):
    values = np.random.default_rng(0).random((2, 4, 30, 40))
    model = mr.cluster(values, mask="none").model
    part = values[(slice(None), *map(slice, shape))]
    scores = np.asarray(mr.apply(model, part, adapt=False).anomaly)
    assert ((scores >= 0) & (scores < 1)).all()


@pytest.mark.parametrize("index", ["rmse", "typicality"])
def test_worst_slice_contains_lesion(result, index):
    assert result.slices()["rmse"].idxmax() in (3, 40)
    for axis, middle in enumerate((28, 24, 14)):
        order = mr.worst_slices(result, index, axis)
        assert abs(order[0] - middle) <= 2
        assert sorted(order) == list(range(3, SHAPE[axis] - 3))


def test_class_areas_count_each_slices_voxels(scan):
    result = mr.cluster(mr.Volume.from_arrays(scan, (3, 0.5, 2)))
    labels = np.asarray(result.labels)
    for axis, area in enumerate((1.0, 6.0, 1.5)):
        others = tuple({0, 1, 2} - {axis})
        expected = [(labels == k).sum(others) * area for k in (1, 2, 3)]
        np.testing.assert_allclose(result.class_areas(axis).T, expected)
