"""A norm for each class, shaped by its fuzzy covariance."""

from dataclasses import dataclass

import numpy as np

from .moments import compute_covariances, compute_weighted_means
from .points import Points
from .rule import MIN_SPREAD


@dataclass(frozen=True)
class Norms:
    """Gustafson and Kessel's norms, with Babuska's two guards against singularity."""

    shrinkage: float
    max_condition: float
    volume: float
    min_variance: float
    """Smaller variances are rounding error, as with linearly dependent channels."""

    @classmethod
    def from_points(
        cls, points: Points, shrinkage: float, max_condition: float
    ) -> Norms:
        weights = points.weights[None]
        mean = compute_weighted_means(
            points.x, weights, np.zeros((1, points.feature_count))
        )
        total = float(weights.sum(dtype=float))
        total_covariance = (
            compute_covariances(points, weights, mean)[0] * total / max(total - 1, 1)
        )
        eigenvalues = np.linalg.eigvalsh(total_covariance)
        min_variance = 1e-6 * float(eigenvalues.max()) + MIN_SPREAD
        volume = float(np.exp(np.log(np.maximum(eigenvalues, min_variance)).mean()))
        return cls(shrinkage, max_condition, volume, min_variance)

    def compute_whitening(
        self, points: Points, weights: np.ndarray, centers: np.ndarray
    ) -> np.ndarray:
        """Return matrices of unit determinant that make each fuzzy class spherical."""
        eigenvalues, eigenvectors = np.linalg.eigh(
            compute_covariances(points, weights, centers)
        )
        eigenvalues = (1 - self.shrinkage) * eigenvalues + self.shrinkage * self.volume
        floor = eigenvalues.max(axis=1, keepdims=True) / self.max_condition
        eigenvalues = np.maximum(eigenvalues, np.maximum(floor, self.min_variance))
        volumes = np.exp(np.log(eigenvalues).mean(axis=1, keepdims=True))
        scaled = np.sqrt(volumes / eigenvalues)[:, :, None] * eigenvectors.transpose(
            0, 2, 1
        )
        # The triangular form gives the same distances for half the work.
        return np.linalg.qr(scaled).R
