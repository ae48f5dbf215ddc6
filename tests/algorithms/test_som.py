import numpy as np
import pytest
from numpy.testing import assert_allclose

import napari_mrclust as mr
from napari_mrclust.algorithms.points import Points
from napari_mrclust.algorithms.som import _update_units


def test_learning_matches_reference_loop():
    rng = np.random.default_rng(0)
    x, maps = rng.random((3, 500), np.float32), rng.random((2, 5, 3))
    wide = 0.1 * np.exp(-(np.subtract.outer(range(5), range(5)) ** 2) / 4)
    steps = np.array([wide, 0.05 * np.eye(5)])
    expected = maps.copy()
    for units in expected:
        for i, point in enumerate(x.T):
            winner = ((units - point) ** 2).sum(axis=1).argmin()
            units += steps[i // 250, winner, :, None] * (point - units)
    _update_units(x, 0, 250, steps[0], maps)
    _update_units(x, 250, 500, steps[1], maps)
    assert_allclose(maps, expected, atol=1e-9)


def test_a_tangled_chain_orders_itself_along_a_line():
    rng = np.random.default_rng(0)
    method = mr.Kohonen(n_clusters=8, radius=4)
    points = Points.from_array(rng.random((1, 4000)))
    units = method.train_maps(points, rng.random((1, 8, 1)), rng).centers.ravel()
    units = units if units[0] < units[-1] else units[::-1]
    assert_allclose(units, (np.arange(8) + 0.5) / 8, atol=0.05)


def test_a_tangled_grid_unfolds_over_a_square():
    rng = np.random.default_rng(0)
    method = mr.Kohonen(n_clusters=9, topology="grid", radius=2)
    points = Points.from_array(rng.random((2, 4000)))
    units = method.train_maps(points, rng.random((1, 9, 2)), rng).centers.reshape(
        3, 3, 2
    )
    for axis in (0, 1):
        assert_allclose(np.linalg.norm(np.diff(units, axis=axis), axis=2), 1 / 3, 0.25)


@pytest.mark.parametrize("topology", ["chain", "grid"])
def test_quantization_error_is_close_to_kmeans(topology, head):
    methods = mr.Kohonen(n_clusters=13, topology=topology), mr.KMeans(n_clusters=13)
    som, kmeans = (mr.cluster(head.volume, m).fidelity().rmse for m in methods)
    assert som < 1.04 * kmeans


@pytest.mark.parametrize(
    "changes", [{"max_iter": 1}, {"radius": 100}, {"radius": 0.01}]
)
def test_extreme_schedules_still_give_distinct_units(changes, head):
    result = mr.cluster(head.volume, mr.Kohonen(**changes), mask=head.brain)
    assert (result.classes.voxels > 0).all()
