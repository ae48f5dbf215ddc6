"""The fuzzy family against published values, a plain reference and its identities."""

import numpy as np
import pytest
from helpers import make_table_volume
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist
from sklearn.datasets import load_iris

import napari_mrclust as mr
from napari_mrclust.algorithms.points import Points

# Pal, Pal, Keller and Bezdek (2005): two diamonds, a bridge and an outlier.
X12 = np.array(
    [
        [-5, -3.34, -3.34, -3.34, -1.67, 1.67, 3.34, 3.34, 3.34, 5, 0, 0],
        [0, 1.67, 0, -1.67, 0, 0, 1.67, 0, -1.67, 0, 0, 10],
    ]
).T
IRIS, SPECIES = load_iris(return_X_y=True)
IRIS_FCM = [
    [5.003966, 3.414089, 1.482816, 0.253546],
    [5.888932, 2.761069, 4.363952, 1.397315],
    [6.775011, 3.052382, 5.646782, 2.053547],
]
FAMILY = [mr.FuzzyCMeans, mr.PCM, mr.PFCM, mr.GK, mr.GKPFCM]


def cluster_table(rows, method, **options):
    return mr.cluster(
        make_table_volume(rows), method, mask="none", scaling="shared", **options
    )


def fit_method(rows, method):
    """The fit on unscaled rows, and its rule with classes by rising centre."""
    actual = method.fit(Points.from_array(rows.T), np.random.default_rng(0))
    return actual, actual.rule.take(np.argsort(actual.rule.centers[:, 0]))


def flatten_map(lazy):
    return np.asarray(lazy).squeeze()


@pytest.mark.parametrize(
    ("rows", "method", "right"),
    [
        (X12[:10], mr.FuzzyCMeans(n_clusters=2), (3.3591, 0)),
        (X12, mr.FuzzyCMeans(n_clusters=2), (2.9854, 0.5435)),
        (X12, mr.PCM(n_clusters=2), (2.1464, 0.0189)),
        (X12, mr.PFCM(n_clusters=2, typicality_weight=1), (2.8386, 0.3648)),
        (X12, mr.PFCM(n_clusters=2), (3.0808, 0.2999)),
    ],
)
def test_x12_centres(rows, method, right):
    expected = [(-right[0], right[1]), right]
    assert_allclose(fit_method(rows, method)[1].centers, expected, atol=2e-4)
    assert_allclose(cluster_table(rows, method).centers, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "degree", "expected"),
    [
        (
            mr.FuzzyCMeans(n_clusters=2),
            "membership",
            ".9364 .9673 .9897 .8994 .9156 .0844 .0327 .0103 .1006 .0636 .5 .5",
        ),
        (
            mr.PCM(n_clusters=2),
            "typicalities",
            ".4918 .655 .8469 .6482 .972 .3511 .1936 .2075 .193 .1337 .6311 .0703",
        ),
        (
            mr.PFCM(n_clusters=2, typicality_weight=1),
            "membership",
            ".9276 .9533 .9901 .906 .9317 .0683 .0467 .0099 .094 .0724 .5 .5",
        ),
        (
            mr.PFCM(n_clusters=2, typicality_weight=1),
            "typicalities",
            ".6213 .8013 .9535 .6422 .8402 .2781 .165 .1706 .157 .1135 .4904 .0725",
        ),
    ],
)
def test_x12_degrees_of_the_left_class(method, degree, expected):
    actual = flatten_map(getattr(cluster_table(X12, method), degree))[0]
    assert_allclose(actual, np.array(expected.split(), float), atol=2e-4)


@pytest.mark.parametrize(
    ("rows", "cost", "penalties"),
    [(X12, 78.2072, [7.8814, 7.8814]), (IRIS, 60.50571, [0.3427, 0.5824, 0.6894])],
)
def test_fcm_objective_and_penalties(rows, cost, penalties):
    actual, rule = fit_method(rows, mr.FuzzyCMeans(n_clusters=len(penalties)))
    assert actual.trace[-1] * len(rows) == pytest.approx(cost, abs=1e-3)
    assert_allclose(rule.spread, penalties, atol=2e-4)


@pytest.mark.parametrize(
    ("method", "centers", "errors"),
    [
        (mr.FuzzyCMeans(), IRIS_FCM, 16),
        (
            mr.PFCM(typicality_weight=1),
            [
                [5.0046, 3.4102, 1.4843, 0.2521],
                [5.9219, 2.7889, 4.3969, 1.4072],
                [6.6237, 3.0148, 5.4625, 1.9919],
            ],
            13,
        ),
        (
            mr.GK(shrinkage=0),
            [
                [5.0141, 3.4379, 1.4654, 0.2441],
                [6.1279, 2.8019, 4.5102, 1.4020],
                [6.3979, 2.9752, 5.3049, 2.0147],
            ],
            15,
        ),
        (
            mr.GKPFCM(),
            [
                [5.0186, 3.4264, 1.4618, 0.2360],
                [5.9731, 2.8001, 4.3594, 1.3734],
                [6.4916, 2.9691, 5.3687, 1.9761],
            ],
            3,
        ),
    ],
)
def test_iris(method, centers, errors):
    assert_allclose(fit_method(IRIS, method)[1].centers, centers, atol=3e-4)
    result = cluster_table(IRIS, method)
    assert_allclose(result.centers, centers, atol=2e-3)
    assert (flatten_map(result.labels) != SPECIES + 1).sum() == errors


def test_iris_partition_coefficient_penalties_and_labels_by_typicality():
    u = flatten_map(cluster_table(IRIS, mr.FuzzyCMeans()).membership)
    assert (u**2).sum() / 150 == pytest.approx(0.7833975, abs=2e-5)
    assert_allclose(
        fit_method(IRIS, mr.GKPFCM())[1].spread, [0.2094, 0.3456, 0.4322], 1e-3
    )
    result = cluster_table(IRIS, mr.PFCM(typicality_weight=1, label_by="typicality"))
    assert (flatten_map(result.labels) != SPECIES + 1).sum() == 14
    assert (
        flatten_map(result.labels) == flatten_map(result.typicalities).argmax(0) + 1
    ).all()


def test_coincident_pcm_centres_are_reported():
    result = cluster_table(IRIS, mr.PCM())
    assert_allclose(result.centers[1:], [[6.17, 2.88, 4.76, 1.61]] * 2, atol=0.01)
    assert any("only 2 of the 3 are distinct" in note for note in result.notes)


def run_reference_gkpfcm(x, v, a, b, m, eta, k, s, beta, euclidean):
    """The algorithm as the docs state it, from the centres of fuzzy c-means."""
    p = x.shape[1]

    def compute_weights(d):
        return (1 / ((d[:, None] / d) ** (1 / (m - 1))).sum(axis=1)) ** m

    def compute_norm(w, centre):
        f = (w * (x - centre).T) @ (x - centre) / w.sum()
        f = (1 - s) * f + s * np.linalg.det(np.cov(x.T)) ** (1 / p) * np.eye(p)
        sizes, axes = np.linalg.eigh(f)
        f = axes * np.maximum(sizes, sizes.max() / beta) @ axes.T
        inner = ((x - centre) @ np.linalg.inv(f) * (x - centre)).sum(axis=1)
        return np.linalg.det(f) ** (1 / p) * inner

    d = ((x - v[:, None]) ** 2).sum(axis=2)
    w = compute_weights(d)
    d = d if euclidean else np.array(list(map(compute_norm, w, v, strict=True)))
    penalty = k * (w * d).sum(axis=1, keepdims=True) / w.sum(axis=1, keepdims=True)
    for _ in range(200):
        d = np.array(list(map(compute_norm, w, v, strict=True)))
        w, t = compute_weights(d), 1 / (1 + (b * d / penalty) ** (1 / (eta - 1)))
        weights = a * w + b * t**eta
        v = weights @ x / weights.sum(axis=1, keepdims=True)
    return v, w ** (1 / m), t


@pytest.mark.parametrize("norm", ["class", "euclidean"])
def test_every_parameter_matches_reference_loop(norm):
    method = mr.GKPFCM(
        membership_weight=2,
        typicality_weight=3,
        fuzziness=1.7,
        typicality_exponent=2.5,
        penalty_factor=0.8,
        shrinkage=0.2,
        max_condition=6,
        penalty_norm=norm,
        min_separation=0,
    )
    start = fit_method(IRIS, mr.FuzzyCMeans(fuzziness=1.7))[1].centers
    v, u, t = run_reference_gkpfcm(
        IRIS, start, 2, 3, 1.7, 2.5, 0.8, 0.2, 6, norm != "class"
    )
    rule, x = fit_method(IRIS, method)[1], Points.from_array(IRIS.T).x
    assert_allclose(rule.centers, v, atol=5e-4)
    assert_allclose(rule.compute_memberships(x), u, atol=1e-3)
    assert_allclose(rule.compute_typicalities(x), t, atol=1e-3)


@pytest.mark.parametrize(
    ("special", "simpler"),
    [
        ({"shrinkage": 1}, mr.PFCM()),
        ({"typicality_weight": 0}, mr.GK()),
        ({"shrinkage": 1, "typicality_weight": 0}, mr.FuzzyCMeans()),
    ],
)
def test_gkpfcm_reduces_to(special, simpler):
    general, reference = (
        cluster_table(IRIS, mr.GKPFCM(**special)),
        cluster_table(IRIS, simpler),
    )
    for name in ("centers", "membership", "typicalities"):
        assert_allclose(getattr(general, name), getattr(reference, name), atol=5e-4)


@pytest.mark.parametrize("cls", [mr.PCM, mr.PFCM])
@pytest.mark.parametrize("count", [2, 3, 6])
def test_the_objective_never_rises(cls, count):
    trace = np.array(fit_method(IRIS, cls(n_clusters=count))[0].trace)
    assert trace[-1] < trace[0]
    assert (np.diff(trace) <= 1e-6 * trace[0]).all()


@pytest.mark.parametrize("count", [2, 3, 6])
def test_the_fcm_objective_never_rises(count):
    trace = np.array(fit_method(IRIS, mr.FuzzyCMeans(n_clusters=count))[0].trace)
    assert trace[-1] < trace[0]
    assert (np.diff(trace) <= 1e-6 * trace[0]).all()


@pytest.mark.parametrize("seed", range(6))
def test_gkpfcm_separates_elongated_classes_and_the_threshold_removes_noise(seed):
    rng = np.random.default_rng(seed)
    side = np.repeat([-1, 1], 400)
    inliers = rng.normal(np.outer(side, [0, 1.5]), np.sqrt([4.47, 0.22]))
    corners = np.repeat([(-9, -6), (-9, 6), (9, -6), (9, 6)], 10, axis=0)
    rows = np.vstack([inliers, corners + rng.uniform(-1, 1, (40, 2))])

    def count_misclassified(result):
        wrong = ((flatten_map(result.labels)[:800] == 1) != (side == 1)).sum()
        return min(wrong, 800 - wrong)

    result = cluster_table(rows, mr.GKPFCM(n_clusters=2)).subsegment(0.05)
    assert count_misclassified(result) <= 4
    assert count_misclassified(cluster_table(rows, mr.FuzzyCMeans(n_clusters=2))) > 100
    atypical = flatten_map(result.subsegments) % 2 == 0
    assert atypical[800:].all()
    assert atypical[:800].mean() < 0.01


@pytest.mark.parametrize("cls", [mr.PFCM, mr.GKPFCM])
def test_centres_stay_apart_on_one_dense_mode_with_a_tail(cls):
    rng = np.random.default_rng(0)
    rows = rng.normal(5, 0.5, (3000, 3)) + rng.exponential(0.6, (3000, 1))

    def measure_separation(result):
        return pdist(result.centers).min()

    apart = measure_separation(cluster_table(rows, mr.FuzzyCMeans(n_clusters=4)))
    assert (
        measure_separation(cluster_table(rows, cls.preset("paper", n_clusters=4)))
        < 0.1 * apart
    )
    result = cluster_table(rows, cls(n_clusters=4))
    assert measure_separation(result) > 0.5 * apart
    assert any("membership weight was raised from 1" in n for n in result.notes)
    assert not any("coincide" in note for note in result.notes)


@pytest.mark.parametrize("cls", FAMILY)
@pytest.mark.parametrize("fuzziness", [1.0001, 10, 100])
def test_extreme_fuzziness_gives_finite_degrees(cls, fuzziness):
    result = cluster_table(IRIS, cls(fuzziness=fuzziness))
    assert_allclose(flatten_map(result.membership).sum(axis=0), 1, atol=1e-5)
    assert np.isfinite(flatten_map(result.typicalities)).all()
    assert len(np.unique(flatten_map(result.labels))) > 1


@pytest.mark.parametrize("cls", FAMILY)
@pytest.mark.parametrize("fuzziness", [1, 0.8])
def test_fuzziness_of_one_or_less_is_refused(cls, fuzziness):
    with pytest.raises(mr.InputError, match="fuzziness should be greater than 1"):
        cls(fuzziness=fuzziness)


@pytest.mark.parametrize("cls", FAMILY)
def test_a_voxel_on_a_centre_has_membership_one(cls):
    rows = np.repeat([(1.0, 4.0), (2.0, 1.0), (4.0, 3.0)], 5, axis=0)
    result = cluster_table(rows, cls())
    assert_allclose(
        flatten_map(result.membership), np.eye(3).repeat(5, axis=1), atol=1e-6
    )
    assert_allclose(flatten_map(result.typicality), 1, atol=1e-3)


@pytest.mark.parametrize("cls", [mr.GK, mr.GKPFCM])
def test_dependent_channels_make_no_singular_covariance(cls):
    rows = np.column_stack([IRIS[:, 2:], IRIS[:, 2] + IRIS[:, 3]])
    labels = flatten_map(cluster_table(rows, cls(shrinkage=0)).labels)
    assert (
        labels == flatten_map(cluster_table(rows[:, :2], cls(shrinkage=0)).labels)
    ).mean() > 0.95


@pytest.mark.parametrize("name", ["fcm", "pfcm", "gk", "gkpfcm", "som", "odc", "odm"])
def test_other_seeds_give_the_same_class_numbers(name, head):
    first, *others = (
        np.asarray(mr.cluster(head.volume, name, mask=head.brain, seed=seed).labels)
        for seed in range(4)
    )
    assert first.max() == 3
    for labels in others:
        assert (labels == first)[head.brain].mean() > 0.99


def test_both_weights_cannot_be_zero():
    with pytest.raises(mr.InputError, match="cannot both be 0"):
        mr.GKPFCM(membership_weight=0, typicality_weight=0)
