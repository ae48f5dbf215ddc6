"""Register sampled voxels of any contrast to maps of class probabilities.

Each voxel is quantized to a bin b. At the point x in the maps it has the likelihood
``p(b | x) = sum over classes k of map_k(x) h_k(b)``, where every class has a free
histogram h_k. The fit moves the voxels to maximize the mean of ``log p(b | x) / p(b)``,
the mutual information of position and intensity in nats.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..core.jit import jit_sum
from ..core.progress import check_cancelled

_OUTLIER_FRACTION = 0.02
"""Fraction of voxels whose intensity is modelled as independent of position."""
_RADIUS_MM = 50.0
"""Scales the matrix, so that a step of 1 in any parameter moves a head about 1 mm."""

_BENDING_MM = 4.0
"""Length scale of the bending penalty relative to the stretching penalty."""
_CURVATURE = 0.02
"""Approximate decrease of the objective per square mm of displacement."""

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


ATLAS_CLASS_COUNT = 8
"""Classes per voxel of `ProbabilityMaps`; constant so that kernels unroll."""


class ProbabilityMaps(NamedTuple):
    """(z, y, x, class) uint8 probabilities, on isotropic voxels of `mm` from `origin`.

    The remainder of a voxel's sum to 255 belongs to an unknown class, as does
    everything outside the grid.
    """

    values: np.ndarray
    origin: np.ndarray
    mm: float

    def interpolate_at(self, points: np.ndarray) -> np.ndarray:
        """Return the (class, n) float32 probabilities at the (3, n) `points` in mm."""
        out = np.zeros((ATLAS_CLASS_COUNT, points.shape[1]), np.float32)
        _interpolate_probabilities(self.values, self.to_indices(points), out)
        return out

    def to_indices(self, points: np.ndarray) -> np.ndarray:
        """Convert (3, n) `points` in mm to fractional voxel indices."""
        out = np.subtract(points, self.origin[:, None], dtype=np.float32, order="C")
        out *= np.float32(1 / self.mm)
        return out


class Likelihood:
    """The objective for the intensity `bins` of sampled voxels, and its histograms."""

    def __init__(
        self, maps: ProbabilityMaps, bins: np.ndarray, ratios: np.ndarray | None = None
    ) -> None:
        self.maps, self.bins = maps, np.ascontiguousarray(bins, np.uint8)
        self.bin_frequencies = (np.bincount(bins, minlength=256) + 0.1) / len(bins)
        self.ratios = np.ones((256, ATLAS_CLASS_COUNT)) if ratios is None else ratios
        """(bin, class): ``h_k(b) / p(b)``."""

    def update_histograms(self, points: np.ndarray, iterations: int = 4) -> None:
        """Run `iterations` of expectation-maximisation with the voxels at `points`."""
        priors = self.maps.interpolate_at(points)
        for _ in range(iterations):
            counts = 0.5 * self.bin_frequencies[:, None] * np.ones(ATLAS_CLASS_COUNT)
            _accumulate_histograms(
                priors, self.bins, self._get_gains(), self.ratios, counts
            )
            self.ratios = counts / counts.sum(axis=0) / self.bin_frequencies[:, None]

    def __call__(self, points: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the objective and its (3, n) gradient with respect to `points`."""
        gradients = np.zeros(points.shape, np.float32)
        odds = np.ones(points.shape[1], np.float32)
        gains, indices = (
            self._get_gains() / np.float32(255),
            self.maps.to_indices(points),
        )
        _compute_odds_and_gradients(
            self.maps.values, indices, self.bins, gains, odds, gradients
        )
        gradients *= np.float32(1 / (self.maps.mm * len(odds)))
        return float(np.log(odds).mean(dtype=float)), gradients

    def _get_gains(self) -> np.ndarray:
        """Return the (bin, class) increase in odds per unit of class probability."""
        return ((1 - _OUTLIER_FRACTION) * (self.ratios - 1)).astype(np.float32)


def maximize_objective(
    objective: Objective, start: np.ndarray, max_iterations: int
) -> tuple[np.ndarray, float]:
    """Run L-BFGS from `start`; return the best parameters and their value.

    `objective` returns its value and gradient.
    """
    from scipy.optimize import minimize

    def compute_cost(x: np.ndarray) -> tuple[float, np.ndarray]:
        check_cancelled()
        value, gradient = objective(x.reshape(start.shape))
        return -value, -gradient.ravel().astype(float)

    options = {
        "maxiter": max_iterations,
        "maxfun": max_iterations + 2,
        "maxcor": 6,
        "gtol": 0,
        "ftol": 1e-6,
    }
    solution = minimize(
        compute_cost, start.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return solution.x.reshape(start.shape), -float(solution.fun)


def transform_points(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the (3, 4) `affine` to (3, n) `points`, independently of chunking."""
    a = affine.astype(np.float32)[:3, :, None]
    z, y, x = points.astype(np.float32, copy=False)
    return a[:, 0] * z + a[:, 1] * y + a[:, 2] * x + a[:, 3]


def fit_affine(
    likelihood: Likelihood,
    points: np.ndarray,
    affine: np.ndarray,
    prior: Objective,
    rounds: int,
    max_iterations: int,
) -> tuple[np.ndarray, float]:
    """Refine the (3, 4) `affine` from `points` to the maps; return it and its score.

    `prior` returns the log prior per voxel of the (3, 3) linear part, and its gradient.
    Each of the `rounds` updates the histograms, then runs `max_iterations` of L-BFGS.
    """
    normalization = np.diag([1 / _RADIUS_MM] * 3 + [1])
    normalization[:3, 3] = -points.mean(axis=1) / _RADIUS_MM
    normalized_points = transform_points(normalization, points)

    def evaluate_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradients = likelihood(transform_points(x, normalized_points))
        log_prior, prior_gradient = prior(x[:, :3] / _RADIUS_MM)
        linear_gradient = (
            np.einsum("an,bn->ab", gradients, normalized_points)
            + prior_gradient / _RADIUS_MM
        )
        return value + log_prior, np.c_[linear_gradient, gradients.sum(axis=1)]

    x, score = affine @ np.linalg.inv(normalization), 0.0
    for _ in range(rounds):
        likelihood.update_histograms(transform_points(x, normalized_points))
        x, score = maximize_objective(evaluate_objective, x, max_iterations)
    return x @ normalization, score


@dataclass(frozen=True, eq=False)
class ControlGrid:
    """The control points of a warp: `shape` nodes from `origin`, `mm` apart."""

    origin: np.ndarray
    shape: tuple[int, ...]
    mm: float

    def displace_points(self, nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Move (3, n) `points` by the interpolated (3, z, y, x) `nodes`."""
        out = np.array(points, np.float32, order="C")
        _interpolate_nodes(
            np.ascontiguousarray(nodes, np.float32), self.to_indices(points), out, False
        )
        return out

    def to_indices(self, points: np.ndarray) -> np.ndarray:
        """Convert (3, n) `points` in mm to fractional node indices within the grid."""
        indices = ProbabilityMaps(np.empty(0), self.origin, self.mm).to_indices(points)
        last = (np.c_[list(self.shape)] - 1.001).astype(np.float32)
        return np.clip(indices, 0, last, out=indices)


def fit_warp(
    likelihood: Likelihood,
    points: np.ndarray,
    control_grid: ControlGrid,
    nodes: np.ndarray,
    stiffness: float,
    rounds: int,
    max_iterations: int,
) -> np.ndarray:
    """Refine the displacements `nodes` of `control_grid`, which warp `points`.

    `stiffness` weights a penalty on stretching and bending. Both are sums of squares in
    the cosine transform of the displacements, so the optimization runs there,
    preconditioned to take large steps on smooth modes and small ones on rough modes.
    """
    from scipy.fft import dctn, idctn

    eigenvalues = [
        (2 - 2 * np.cos(np.pi * np.arange(n) / n)) / control_grid.mm**2
        for n in control_grid.shape
    ]
    stretch = np.add.outer(np.add.outer(*eigenvalues[:2]), eigenvalues[2])
    penalty = stiffness * (stretch + (_BENDING_MM * stretch) ** 2) / stretch.size
    scale = np.sqrt(stretch.size / (1 + penalty * stretch.size / _CURVATURE))
    indices = control_grid.to_indices(points)

    def to_displacements(x: np.ndarray) -> np.ndarray:
        return idctn((x * scale).astype(np.float32), axes=(1, 2, 3), norm="ortho")

    def warp_points(x: np.ndarray) -> np.ndarray:
        out = points.copy()
        _interpolate_nodes(to_displacements(x), indices, out, False)
        return out

    def evaluate_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradients = likelihood(warp_points(x))
        node_gradients = np.zeros(nodes.shape, np.float32)
        _interpolate_nodes(node_gradients, indices, gradients, True)
        penalty_gradient = penalty * scale * x
        gradient = (
            dctn(node_gradients, axes=(1, 2, 3), norm="ortho") - penalty_gradient
        ) * scale
        return value - float((penalty_gradient * scale * x).sum()) / 2, gradient

    x = dctn(nodes, axes=(1, 2, 3), norm="ortho") / scale
    for _ in range(rounds):
        likelihood.update_histograms(warp_points(x))
        x, _ = maximize_objective(evaluate_objective, x, max_iterations)
    return to_displacements(x)


@jit_sum
def _accumulate_histograms(
    priors: np.ndarray,
    bins: np.ndarray,
    gains: np.ndarray,
    ratios: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add each voxel's class posteriors to the (bin, class) `counts`."""
    for n in range(len(bins)):
        b, odds = bins[n], np.float32(1)
        for k in range(ATLAS_CLASS_COUNT):
            odds += priors[k, n] * gains[b, k]
        inverse = np.float32(1) / max(odds, np.float32(1e-3))
        for k in range(ATLAS_CLASS_COUNT):
            counts[b, k] += priors[k, n] * inverse * ratios[b, k]


@jit_sum
def _interpolate_nodes(
    nodes: np.ndarray, indices: np.ndarray, values: np.ndarray, adjoint: bool
) -> None:
    """Add the trilinear interpolation of `nodes` at `indices` to `values`.

    With `adjoint`, distribute `values` onto `nodes` with the same weights instead.
    """
    one = np.float32(1)
    for n in range(indices.shape[1]):
        z = np.uint32(indices[0, n])
        y = np.uint32(indices[1, n])
        x = np.uint32(indices[2, n])
        u = indices[0, n] - np.float32(z)
        v = indices[1, n] - np.float32(y)
        w = indices[2, n] - np.float32(x)
        x1 = x + np.uint32(1)
        for a in range(3):
            value = values[a, n]
            for i in range(2):
                for j in range(2):
                    weight = (u if i else one - u) * (v if j else one - v)
                    zi, yj = z + np.uint32(i), y + np.uint32(j)
                    if adjoint:
                        nodes[a, zi, yj, x] += weight * (one - w) * value
                        nodes[a, zi, yj, x1] += weight * w * value
                    else:
                        low = nodes[a, zi, yj, x]
                        value += weight * (low + w * (nodes[a, zi, yj, x1] - low))
            values[a, n] = value


@jit_sum
def _interpolate_probabilities(
    maps: np.ndarray, indices: np.ndarray, out: np.ndarray
) -> None:
    """Write the (class, n) trilinear interpolation of `maps` at `indices` to `out`."""
    flat, one = maps.reshape(-1), np.float32(1)
    z_stride, y_stride = np.uint64(maps.strides[0]), np.uint64(maps.strides[1])
    for n in range(indices.shape[1]):
        corner, u, v, w = _locate_cell(
            maps.shape, indices[0, n], indices[1, n], indices[2, n]
        )
        if corner < 0:
            continue
        s = np.float32(1 / 255)
        a = (one - u) * (one - v) * s
        b = (one - u) * v * s
        c = u * (one - v) * s
        d = u * v * s
        for k in range(ATLAS_CLASS_COUNT):
            p = np.uint64(corner + k)
            q = p + np.uint64(ATLAS_CLASS_COUNT)
            left = (
                a * flat[p]
                + b * flat[p + y_stride]
                + c * flat[p + z_stride]
                + d * flat[p + z_stride + y_stride]
            )
            right = (
                a * flat[q]
                + b * flat[q + y_stride]
                + c * flat[q + z_stride]
                + d * flat[q + z_stride + y_stride]
            )
            out[k, n] = left + w * (right - left)


@jit_sum
def _compute_odds_and_gradients(
    maps: np.ndarray,
    indices: np.ndarray,
    bins: np.ndarray,
    gains: np.ndarray,
    odds: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Write each voxel's ``p(b | x) / p(b)`` to `odds`, and the gradient of its log."""
    flat, one = maps.reshape(-1), np.float32(1)
    z_stride, y_stride = np.uint64(maps.strides[0]), np.uint64(maps.strides[1])
    for n in range(indices.shape[1]):
        corner, u, v, w = _locate_cell(
            maps.shape, indices[0, n], indices[1, n], indices[2, n]
        )
        if corner < 0:
            continue
        # For each of the cell's four edges along x: its first value and its slope.
        a = b = c = d = da = db = dc = dd = np.float32(0)
        for k in range(ATLAS_CLASS_COUNT):
            gain, p = gains[bins[n], k], np.uint64(corner + k)
            q = p + np.uint64(ATLAS_CLASS_COUNT)
            a, da = a + gain * flat[p], da + gain * flat[q]
            b, db = b + gain * flat[p + y_stride], db + gain * flat[q + y_stride]
            c, dc = c + gain * flat[p + z_stride], dc + gain * flat[q + z_stride]
            d = d + gain * flat[p + z_stride + y_stride]
            dd = dd + gain * flat[q + z_stride + y_stride]
        da, db, dc, dd = da - a, db - b, dc - c, dd - d
        a, b, c, d = a + w * da, b + w * db, c + w * dc, d + w * dd
        near, far = a + v * (b - a), c + v * (d - c)
        odds[n] = max(one + near + u * (far - near), np.float32(1e-3))
        inverse = one / odds[n]
        gradients[0, n] = (far - near) * inverse
        gradients[1, n] = ((one - u) * (b - a) + u * (d - c)) * inverse
        da, dc = da + v * (db - da), dc + v * (dd - dc)
        gradients[2, n] = (da + u * (dc - da)) * inverse


@jit_sum
def _locate_cell(
    shape: tuple[int, ...], z: float, y: float, x: float
) -> tuple[int, Any, Any, Any]:
    """Return the flat index of the cell's first corner, and the fractional offsets.

    The index is -1 if (z, y, x) is outside the grid.
    """
    if not (0 <= z < shape[0] - 1 and 0 <= y < shape[1] - 1 and 0 <= x < shape[2] - 1):
        return -1, z, y, x
    i, j, k = int(z), int(y), int(x)
    corner = ((i * shape[1] + j) * shape[2] + k) * ATLAS_CLASS_COUNT
    return corner, z - np.float32(i), y - np.float32(j), x - np.float32(k)
