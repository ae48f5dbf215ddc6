import numpy as np
import pandas as pd
import pytest
from helpers import make_table_volume
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.datasets import load_iris, make_blobs

import napari_mrclust as mr
from napari_mrclust.algorithms.points import Points
from napari_mrclust.algorithms.rule import CenterRule
from napari_mrclust.metrics.validity import compute_validity_indices

UNSCALED_OPTIONS = {"mask": "none", "scaling": "shared"}


def test_indices_against_scikit_learn_and_their_formulas():
    rows = load_iris().data
    table = mr.sweep(make_table_volume(rows), "fcm", [4, 3], **UNSCALED_OPTIONS).table
    assert table.index.tolist() == [3, 4]
    assert table.partition_coefficient[3] == pytest.approx(0.7833975, abs=2e-5)
    for count, actual in table.iterrows():
        result = mr.cluster(
            make_table_volume(rows),
            mr.FuzzyCMeans(n_clusters=count),
            **UNSCALED_OPTIONS,
        )
        labels, v = np.ravel(result.labels), result.centers
        for name in ("calinski_harabasz", "davies_bouldin", "silhouette"):
            expected = getattr(metrics, f"{name}_score")(rows, labels)
            assert actual[name] == pytest.approx(expected, 1e-4)
        u = np.asarray(result.membership).squeeze()
        error = (u**2 * metrics.euclidean_distances(v, rows, squared=True)).sum() / 150
        gap = np.sort(metrics.euclidean_distances(v, squared=True))[:, 1].min()
        assert actual.xie_beni == pytest.approx(error / gap, 1e-4)


def test_empty_and_single_classes():
    points = Points.from_array([[0, 1, 3, 20]])
    rule = CenterRule(centers=[[1], [20], [99]], spread=[1, 1, 1])
    expected = metrics.silhouette_score(points.x.T, [0, 0, 0, 1])
    assert compute_validity_indices(points, rule)["silhouette"] == pytest.approx(
        expected, 1e-5
    )
    assert np.isnan(
        compute_validity_indices(points, rule.take([0, 2]))["davies_bouldin"]
    )


@pytest.mark.parametrize("method", ["kmeans", "fcm", "som"])
def test_every_index_finds_five_blobs(method):
    centers = [(10, 10), (10, 20), (20, 10), (20, 20), (30, 15)]
    rows, _ = make_blobs(1500, centers=centers, random_state=0)
    actual = mr.sweep(make_table_volume(rows), method, range(2, 8), **UNSCALED_OPTIONS)
    assert actual.best == dict.fromkeys(actual.table, 5)
    assert list(actual.higher_is_better) == list(actual.table)


def test_blocks_and_saving(head, tmp_path):
    actual = mr.sweep(head.volume, counts=range(2, 5), mask=head.brain, block=(1, 2, 2))
    actual.save(tmp_path / "out")
    saved = pd.read_csv(tmp_path / "out" / "sweep.csv", index_col="classes")
    assert_allclose(saved, actual.table, 1e-7, equal_nan=False)
    assert (tmp_path / "out" / "sweep.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(mr.InputError, match="already holds"):
        actual.save(tmp_path / "out")


@pytest.mark.parametrize(
    ("method", "counts", "message"),
    [
        ("odc", [2], "finds its own class count"),
        ("fcm", [], "at least one"),
        ("fcm", 5, "such as range"),
        ("fcm", "25", "such as range"),
        ("fcm", [1, 2], "n_clusters"),
    ],
)
def test_invalid_arguments_raise_input_error(method, counts, message, head):
    with pytest.raises(mr.InputError, match=message):
        mr.sweep(head.volume, method, counts)


@pytest.mark.parametrize("counts", [range(2, 10**9), range(2, 10**30)])
def test_huge_range_raises_input_error(tmp_path, counts):
    values = np.arange(512.0).reshape(8, 8, 8)
    with pytest.raises(mr.InputError, match="255"):
        mr.sweep(values, "kmeans", counts)
    with pytest.raises(mr.InputError, match="255"):
        mr.batch({"a": values}, "kmeans", tmp_path / "out", pooled=True, sweep=counts)
    assert not (tmp_path / "out").exists()
