"""iLIAC, DAAC and ONM, and the merging and covering that they share."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

import napari_mrclust as mr
from napari_mrclust.algorithms.agglomeration import build_dendrogram
from napari_mrclust.algorithms.cover import compute_adjacency, find_greedy_cover
from napari_mrclust.algorithms.iliac import compute_merge_cost
from napari_mrclust.algorithms.points import Points

COUNTERS = [mr.ILIAC, mr.DAAC, mr.ONM, mr.LAMDA]


def fit_method(method, x, block=1):
    return method.fit(Points.from_array(x, block), np.random.default_rng(0))


def make_blobs(centers, n, sd, seed=0):
    rng = np.random.default_rng(seed)
    index = np.arange(n) % len(centers)
    x = np.array(centers)[index] + rng.normal(0, sd, (n, len(centers[0])))
    return x.T.astype(np.float32, order="C"), index


@pytest.mark.parametrize("method", ["median", "centroid"])
@pytest.mark.parametrize(("n", "p"), [(2, 1), (257, 1), (300, 2), (500, 4), (200, 24)])
def test_merging_equals_scipy(method, n, p):
    x = np.random.default_rng(n).normal(size=(p, n))
    tree, expected = build_dendrogram(x, method == "centroid"), linkage(x.T, method)
    assert np.allclose(tree.heights, expected[:, 2])
    assert np.array_equal(tree.sizes.sum(axis=1), expected[:, 3])
    groups = {i: {i} for i in range(n)}
    cut = max(n - 7, 0)
    for step, (a, b) in enumerate(expected[:cut, :2].astype(int)):
        groups[n + step] = groups.pop(a) | groups.pop(b)
    members = tree.assign_clusters(cut)
    actual = [np.flatnonzero(members == k).tolist() for k in np.unique(members)]
    assert sorted(actual) == sorted(map(sorted, groups.values()))
    assert tree.count_clusters(3)[cut] == sum(len(g) >= 3 for g in groups.values())


def test_of_equal_gaps_the_lowest_merges_first():
    tree = build_dendrogram(np.array([[30.0, 10, 0, 20]]))
    assert sorted(tree.pairs[0]) == [1, 2]
    assert tree.heights.tolist() == [10, 10, 20]


@pytest.mark.parametrize(("average", "count"), [("plain", 2), ("weighted", 3)])
def test_iliac_hand_values(average, count):
    grey = np.array([[0, 0, 0, 0, 3, 7, 100.0]])
    assert compute_merge_cost(grey) == pytest.approx(5.8733, abs=1e-4)
    actual = fit_method(mr.ILIAC.preset("paper", average=average), grey / 255)
    assert len(actual.rule.centers) == count


def test_the_widened_cost_counts_only_independent_channels():
    a, b = np.array([[0, 0, 100, 100.0], [0, 100, 0, 100]])
    assert compute_merge_cost(np.array([a, a]), widen=True) == pytest.approx(50**0.5)
    assert compute_merge_cost(np.array([a, b]), widen=True) == pytest.approx(50**0.75)


def test_iliac_sees_only_the_mean_of_a_block():
    x = np.tile(np.float32([[0.1, 0.3, 0.9], [0.3, 0.1, 0.9]]), 20)
    assert fit_method(mr.ILIAC(), x, block=2).rule.assign(x)[:3].tolist() == [0, 0, 1]
    assert len(fit_method(mr.ONM(), x, block=2).rule.centers) == 3


@pytest.mark.parametrize("recount", [True, False])
def test_cover_matches_reference(recount):
    x = np.random.default_rng(0).random((2, 300), np.float32)
    near = [set(np.flatnonzero(row < 0.1)) for row in cdist(x.T, x.T)]
    free, expected = set(range(300)), []
    while free:
        counts = {i: len(near[i] & free if recount else near[i]) for i in sorted(free)}
        best = max(counts, key=counts.get)
        if counts[best] < 6:
            break
        expected.append(best)
        free -= near[best]
    assert len(expected) > 10
    assert find_greedy_cover(compute_adjacency(x, 0.1), 6, 255, recount) == expected


def test_daac_counts_frequent_values():
    grey = np.repeat([10, 11, 100, 180, 250], [2000, 1000, 971, 15, 14])
    actual = fit_method(mr.DAAC.preset("paper"), grey[None] / 255)
    assert np.allclose(
        255 * actual.rule.centers.ravel(), [31 / 3, 100, (15 * 180 + 14 * 250) / 29]
    )


def test_onm_equals_scikit_learn_from_the_same_seeds():
    x, _ = make_blobs([(0.2, 0.3), (0.5, 0.6), (0.7, 0.3)], 3000, 0.06)
    seeds = x.T[mr.ONM().find_seeds(Points.from_array(x)).indices].astype(float)
    expected = KMeans(len(seeds), init=seeds, n_init=1, tol=0).fit(x.T.astype(float))
    rule = fit_method(mr.ONM(), x).rule
    assert len(seeds) > 3
    assert np.allclose(rule.centers, expected.cluster_centers_, atol=1e-6)
    assert np.array_equal(rule.assign(x), expected.labels_)


@pytest.mark.parametrize("cls", COUNTERS)
def test_tight_groups_are_counted(cls):
    corners = [(0.1, 0.1), (0.1, 0.9), (0.9, 0.1), (0.9, 0.9), (0.5, 0.5)]
    x, truth = make_blobs(corners, 6000, 0.002)
    rule = fit_method(cls(), x).rule
    assert len(rule.centers) == 5
    assert len(set(zip(rule.assign(x), truth, strict=True))) == 5


@pytest.mark.parametrize("cls", COUNTERS)
def test_the_count_does_not_grow_with_the_voxels(cls):
    centers = np.random.default_rng(1).uniform(0.2, 0.8, (4, 3))
    few, many = (
        len(fit_method(cls(), make_blobs(centers, n, 0.05)[0]).rule.centers)
        for n in (4000, 150_000)
    )
    assert 2 <= many <= 1.3 * few + 1


@pytest.mark.parametrize("cls", COUNTERS)
def test_sixteen_noisy_channels_keep_tissues_apart(cls):
    centers = np.random.default_rng(2).uniform(0.1, 0.9, (4, 16))
    x, truth = make_blobs(centers, 5000, 0.05)
    rule = fit_method(cls(), x).rule
    votes = np.zeros((len(rule.centers), 4))
    np.add.at(votes, (rule.assign(x), truth), 1)
    assert len(rule.centers) <= 60
    assert votes.max(axis=1).sum() > 0.99 * 5000


@pytest.mark.parametrize("cls", COUNTERS)
def test_the_limit_holds_and_is_reported(cls):
    actual = fit_method(cls(max_classes=3), np.random.default_rng(0).random((2, 3000)))
    assert 2 <= len(actual.rule.centers) <= 3
    assert "limit of 3" in " ".join(actual.notes)


@pytest.mark.parametrize("cls", [mr.ILIAC, mr.DAAC, mr.ONM])
def test_a_rare_second_value_still_gives_two_classes(cls):
    x = np.zeros((1, 50_000))
    x[0, 123] = 1
    assert np.allclose(np.sort(fit_method(cls(), x).rule.centers.ravel()), [0, 1])


@pytest.mark.parametrize("cls", [mr.DAAC, mr.ONM])
def test_the_papers_radius_is_refused_where_nothing_is_dense(cls):
    with pytest.raises(mr.InputError, match="No distinct object has enough"):
        fit_method(cls.preset("paper"), np.random.default_rng(0).random((8, 4000)))
