"""A Gaussian mixture, fitted by expectation-maximisation."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np

from ..core.errors import InputError
from ..core.parameters import Help
from ..core.progress import report_progress
from ..core.records import Axes, Floats
from .degrees import compute_possibility, softmax
from .distances import (
    argmin_over_classes,
    compute_squared_distances,
    find_nearest_centers,
)
from .initialization import fit_with_restarts
from .kmeans import run_lloyd
from .method import ClassCount, Fit, MaxIterations, Method, Restarts, Tolerance
from .moments import MIN_BLAS_FEATURES, compute_covariances, compute_weighted_means
from .points import Points
from .rule import Rule

_VARIANCE_FLOOR = 1e-6
"""Added to every variance, so that no class collapses onto one value."""
_MAX_POINTS_WITH_PRIORS = 16_000


class GaussianRule(Rule, kind="gaussians"):
    """Classes as normal distributions.

    Attributes
    ----------
    whiten
        Lower triangular matrices that turn each class into a standard normal.
    log_weight
        The logarithm of each class's share of the mixture.
    """

    whiten: Annotated[Floats, Axes("class", "feature", "feature")]
    log_weight: Annotated[Floats, Axes("class")]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.whiten.diagonal(axis1=1, axis2=2) > 0).all():
            raise ValueError("whiten must have a positive diagonal")

    def compute_energies(self, x: np.ndarray) -> np.ndarray:
        log_normalizer = np.log(self.whiten.diagonal(axis1=1, axis2=2)).sum(axis=1)
        log_normalizer += self.log_weight - len(x) / 2 * np.log(2 * np.pi)
        out = compute_squared_distances(x, self.centers, self.whiten)
        out *= np.float32(0.5)
        out -= log_normalizer[:, None].astype(np.float32)
        return out

    def assign(self, x: np.ndarray) -> np.ndarray:
        return argmin_over_classes(self.compute_energies(x))

    def compute_memberships(self, x: np.ndarray) -> np.ndarray:
        return softmax(self.compute_energies(x))

    def compute_typicalities(self, x: np.ndarray) -> np.ndarray:
        # The mean squared Mahalanobis distance of a class is the number of features.
        squared = compute_squared_distances(x, self.centers, self.whiten)
        return compute_possibility(squared, np.array(len(x)), 2)


class GaussianMixture(Method, kind="gmm"):
    """Each class is a normal distribution with its own size and shape.

    With prior maps there is one class for each map, in their order.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.GaussianMixture(n_clusters=4, covariance="tied"))
    """

    title = "Gaussian mixture"
    rank = 140
    takes_priors = True

    n_clusters: ClassCount = 3
    covariance: Annotated[
        Literal["full", "tied", "diagonal", "spherical"],
        Help(
            "The shape of classes: any, one for all, along the channels, or round.",
            label="Covariance",
        ),
    ] = "full"
    n_init: Restarts = 8
    max_iter: MaxIterations = 200
    tol: Tolerance = 1e-4

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        if points.priors is None:
            start = fit_with_restarts(
                run_lloyd, points, self.n_clusters, self.n_init, 1e-4, rng
            )
            points, centers = points.summary, start.centers
            is_assigned = (
                find_nearest_centers(points.x, centers)[0] == np.c_[: len(centers)]
            )
            responsibilities, labels = is_assigned.astype(np.float32), None
        else:
            if len(points.priors) < 2:
                raise InputError("Give a prior map for each class: at least 2, not 1.")
            points.check_distinct_count(len(points.priors))
            points = points.subsample(_MAX_POINTS_WITH_PRIORS, rng)
            assert points.priors is not None
            responsibilities, labels = (
                points.priors,
                tuple(range(1, len(points.priors) + 1)),
            )
            centers = np.zeros((len(responsibilities), points.feature_count))
        trace: list[float] = []
        min_gain = self._compute_min_gain(points, len(centers))
        for iteration in range(self.max_iter):
            report_progress("Fitting", iteration, self.max_iter)
            rule = self._run_m_step(points, responsibilities, centers)
            responsibilities, cost = _run_e_step(points, rule)
            trace.append(cost)
            max_shift, centers = np.abs(rule.centers - centers).max(), rule.centers
            if iteration and (
                max_shift <= self.tol or abs(trace[-2] - cost) < min_gain
            ):
                break
        return Fit(rule=rule, labels=labels, trace=tuple(trace))

    def _compute_min_gain(self, points: Points, class_count: int) -> float:
        """Return the gain in mean log-likelihood at which to stop; 0 with few features.

        By chance alone, n points gain 1 / 2n from each free parameter (Wilks).
        """
        p = points.feature_count
        covariance_parameters = {
            "full": class_count * p * (p + 1) / 2,
            "tied": p * (p + 1) / 2,
        }
        parameter_count = class_count * p + covariance_parameters.get(
            self.covariance, 0
        )
        chance_gain = parameter_count / (2 * float(points.weights.sum()))
        return 10 * self.tol * chance_gain if p >= MIN_BLAS_FEATURES else 0.0

    def _run_m_step(
        self, points: Points, responsibilities: np.ndarray, previous: np.ndarray
    ) -> GaussianRule:
        weights = responsibilities * points.weights
        mixing_weights = weights.sum(axis=1, dtype=np.float64) + 1e-12
        mixing_weights /= mixing_weights.sum()
        centers = compute_weighted_means(points.x, weights, previous)
        covariance, identity = (
            compute_covariances(points, weights, centers),
            np.eye(points.feature_count),
        )
        if self.covariance == "tied":
            covariance[:] = np.einsum("k,kfg->fg", mixing_weights, covariance)
        elif self.covariance == "diagonal":
            covariance *= identity
        elif self.covariance == "spherical":
            covariance = (
                np.einsum("kff,gh->kgh", covariance, identity) / points.feature_count
            )
        rule = GaussianRule(
            centers=centers,
            whiten=np.tril(
                np.linalg.inv(
                    np.linalg.cholesky(covariance + _VARIANCE_FLOOR * identity)
                )
            ),
            log_weight=np.log(mixing_weights),
        )
        # Prior maps replace the mixing weights.
        return (
            rule
            if points.priors is None
            else replace(rule, log_weight=0 * mixing_weights)
        )


def _run_e_step(points: Points, rule: GaussianRule) -> tuple[np.ndarray, float]:
    """Return the posterior of each class, and the mean negative log-likelihood."""
    energies = rule.compute_energies(points.x)
    if points.scatter:  # add the variance within merged points
        scatter_energy = points.scatter / 2 * (rule.whiten**2).sum(axis=(1, 2))
        energies += scatter_energy[:, None].astype(np.float32)
    if points.priors is not None:
        energies -= np.log(points.priors)
    responsibilities = softmax(energies)
    costs = energies.min(axis=0) + np.log(responsibilities.max(axis=0))
    return responsibilities, float(
        np.average(costs.astype(float), weights=points.weights)
    )
