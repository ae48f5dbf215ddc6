import numpy as np
import pytest
from helpers import compute_mean_dice
from sklearn.mixture import GaussianMixture as Reference

import napari_mrclust as mr
from napari_mrclust.algorithms.points import Points


def make_blobs(count):
    rng = np.random.default_rng(0)
    shapes = rng.normal(0, 0.035, (3, 3, 3))
    means = [(0.2, 0.3, 0.8), (0.4, 0.5, 0.6), (0.7, 0.4, 0.4)]
    parts = zip(means, shapes, (0.2, 0.3, 0.5), strict=True)
    x = [m + rng.normal(size=(int(count * n), 3)) @ s for m, s, n in parts]
    return np.concatenate(x)


@pytest.mark.parametrize(
    ("fitted", "theirs"),
    [("full",) * 2, ("tied",) * 2, ("diagonal", "diag"), ("spherical",) * 2],
)
def test_fit_matches_scikit_learn(fitted, theirs):
    x = make_blobs(3000)
    points = Points.from_array(x.T)
    method = mr.GaussianMixture(covariance=fitted, tol=1e-6)
    fit = method.fit(points, np.random.default_rng(0))
    reference = Reference(3, covariance_type=theirs, tol=1e-9, random_state=0).fit(x)
    rule, order = fit.rule, reference.means_[:, 0].argsort()
    rule = rule.take(rule.centers[:, 0].argsort())
    assert np.allclose(rule.centers, reference.means_[order], atol=1e-4)
    posterior = reference.predict_proba(x).T[order]
    assert np.allclose(rule.compute_memberships(points.x), posterior, atol=5e-3)
    assert fit.trace[-1] == pytest.approx(-reference.score(x), abs=1e-4)
    assert (np.diff(fit.trace) < 1e-5).all()


def test_merged_points_give_the_fit_of_all():
    x = make_blobs(40_000)
    fit = mr.GaussianMixture().fit(Points.from_array(x.T), np.random.default_rng(0))
    reference = Reference(3, tol=1e-6, random_state=0).fit(x)
    actual, expected = (
        np.sort(m, axis=0) for m in (fit.rule.centers, reference.means_)
    )
    assert np.allclose(actual, expected, atol=1e-3)


def test_priors_set_the_number_and_order_of_classes(head):
    priors = [0.2 + (head.truth == k) for k in (3, 1, 2)]
    method = mr.GaussianMixture(n_clusters=7)
    result = mr.cluster(head.volume, method, mask=head.brain, priors=priors)
    labels = np.array([0, 3, 1, 2])[np.asarray(result.labels)]
    assert (labels == head.truth)[head.brain].mean() > 0.9
    again = mr.apply(result, head.volume, mask=head.brain, priors=priors)
    assert np.array_equal(again.labels, result.labels)


def test_priors_separate_classes_of_equal_intensity():
    truth = np.ones((4, 30, 30), int)
    truth[..., 15:] = 2
    image = np.random.default_rng(0).normal(100, 5, truth.shape)
    priors = [0.1 + (truth == k) for k in (1, 2)]
    result = mr.cluster(image, "gmm", mask="none", priors=priors)
    assert compute_mean_dice(result.labels, truth, (1, 2)) > 0.99


def test_one_prior_is_refused(head):
    with pytest.raises(mr.InputError, match="at least 2"):
        mr.cluster(head.volume, "gmm", priors=[head.brain])
