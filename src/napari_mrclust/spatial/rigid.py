"""Rigid registration by normalized gradient fields, and a test of its result.

Any two contrasts of one head have edges at the same positions, regardless of their sign
and of the bias field. So the fit maximizes the mean squared cosine between the
gradients of the two images.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .pyramid import PyramidLevel
from .registration import maximize_objective, transform_points

MIN_OVERLAP_POINTS = 100
"""Minimum number of points inside both images for a valid fit."""
_GRADIENT_EPSILON_FRACTION = 0.05
"""Squared gradients below this fraction of their median get little weight."""
_INITIAL_STEP_CELLS = 0.3
"""The optimiser's first step, in cells."""
_EVALUATIONS_PER_ROUND = 60_000
"""Points times iterations per round; with fewer points, more iterations are run."""


_PROBE_SHIFT_CELLS = 1.5
"""Shift in cells; about the width of a sulcus, so that the head's outline cancels."""
_MIN_SIMILARITY = 0.07
"""Pairs of one head scored 0.11 to 0.84, and pairs of two heads up to 0.06."""
_THICK_SLICE_MM, _MIN_THICK_SLICE_SIMILARITY = 4.5, 0.03
"""Thicker slices hide cortical folds, which lowers the similarity of one head."""
_MIN_SPREAD_CELLS = 6
"""Minimum standard deviation of the points on any axis, in cells; excludes slabs."""
_DETAIL_RANGE = (0.17, 0.52)
"""Fraction of edge agreement that the shift removes: less is blur, more is noise."""
_MIN_CONCLUSIVE_POINTS = 3000
"""Minimum points inside both images to conclude that they show different anatomy."""


@dataclass(frozen=True, eq=False)
class EdgePoints:
    """Points of the fixed image, concentrated at its edges.

    Attributes
    ----------
    points
        (3, n) coordinates in mm.
    normals
        (3, n) gradient directions; shorter than 1 where the gradient is weak.
    """

    level: PyramidLevel
    points: np.ndarray
    normals: np.ndarray

    @classmethod
    def from_level(cls, level: PyramidLevel, count: int) -> EdgePoints:
        """Sample about `count` points with probability proportional to the gradient."""
        rng = np.random.default_rng(0)
        valid_cells = np.flatnonzero(~np.isnan(level.values))
        strata = np.arange(4 * count * bool(len(valid_cells))) + rng.random()
        cells = valid_cells[(strata * len(valid_cells) / (4 * count)).astype(int)]
        indices = np.array(np.unravel_index(cells, level.grid.shape)[::-1], np.float32)
        is_long_axis = np.c_[list(level.grid.shape[::-1])] > 1
        indices += (
            rng.random(indices.shape, np.float32) - np.float32(0.5)
        ) * is_long_axis
        gradients = _apply_linear(
            np.linalg.inv(level.grid.affine).T, level.compute_derivatives(indices)[0]
        )
        magnitudes = np.nan_to_num(np.sqrt(dot_columns(gradients, gradients)))
        if magnitudes.any():  # clip, or the scalp would outweigh the brain
            magnitudes = np.minimum(
                magnitudes, np.quantile(magnitudes[magnitudes > 0][::4], 0.85)
            )
        is_sampled = rng.random(len(magnitudes)) * magnitudes.sum() < magnitudes * count
        gradients = gradients.compress(is_sampled, axis=1)
        indices = indices.compress(is_sampled, axis=1)
        squared_norms = dot_columns(gradients, gradients)
        normals = gradients / np.sqrt(squared_norms + _estimate_epsilon(squared_norms))
        return cls(level, transform_points(level.grid.affine, indices), normals)

    def __len__(self) -> int:
        return self.points.shape[1]

    def select_points(self, is_selected: np.ndarray) -> EdgePoints:
        """Return the points for which `is_selected` is true."""
        points, normals = (
            a.compress(is_selected, 1) for a in (self.points, self.normals)
        )
        return EdgePoints(self.level, points, normals)

    @cached_property
    def center(self) -> np.ndarray:
        return self.points.mean(axis=1, dtype=float)

    @cached_property
    def offsets(self) -> np.ndarray:
        return self.points - self.center[:, None].astype(np.float32)

    @cached_property
    def motion_basis(self) -> np.ndarray:
        """(6, n) rotations and translations that each move the points about a cell.

        For a grid under 4 cells thick, only the three in-plane motions are included.
        """
        grid, radius = (
            self.level.grid,
            np.sqrt(dot_columns(self.offsets, self.offsets).mean()),
        )
        thinnest = int(np.argmin(grid.shape[::-1]))
        axes = np.roll(grid.affine[:3, :3] / grid.spacing[::-1], -thinnest, axis=1)
        basis = np.kron(np.diag([1.2 / radius, 1]), axes) * self.level.cell_mm
        return basis if min(grid.shape) >= 4 else basis[:, [0, 4, 5]]

    def measure_distance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the RMS distance in mm between the points under two transforms."""
        displacements = transform_points(
            first - second, self.points[:, :: len(self) // 1000 + 1]
        )
        return float(np.sqrt(dot_columns(displacements, displacements).mean()))


class GradientMetric:
    """The mean squared cosine between the gradients of `moving` and `edges`.

    Transforms are (4, 4), from mm in the fixed image to mm in the moving one. Only
    points that have a gradient under `initial_transform` are scored.
    """

    def __init__(
        self, edges: EdgePoints, moving: PyramidLevel, initial_transform: np.ndarray
    ) -> None:
        self.edges, self.moving = edges, moving
        gradients = self._sample_moving(initial_transform)[1]
        squared_norms = dot_columns(gradients, gradients)
        self.is_valid = squared_norms > 0
        self._epsilon = _estimate_epsilon(squared_norms)
        self._initial_scores = dot_columns(edges.normals, gradients) ** 2 / (
            squared_norms + self._epsilon
        )

    def __call__(self, transform: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the score and its gradients in a rotation and a translation.

        Both motions are applied before `transform`. A point that leaves the moving
        image keeps its initial score, or the fit would gain by moving low-scoring
        points out of bounds.
        """
        matrix, gradients, hessians = self._sample_moving(transform)
        gradients *= self.is_valid
        squared_norms = dot_columns(gradients, gradients)
        projections = dot_columns(self.edges.normals, gradients)
        ratio = projections / (squared_norms + self._epsilon)
        sensitivities = ratio * (self.edges.normals - ratio * gradients)
        hessian_products = np.einsum(
            "abn,bn->an", hessians, _apply_linear(matrix, sensitivities)
        )
        translation_gradients = _apply_linear(
            matrix.T, np.where(np.isnan(hessian_products), 0, hessian_products)
        )
        # A rotation moves each point and also rotates the gradient at it.
        outer_product_sum = np.einsum(
            "an,bn->ab", self.edges.offsets, translation_gradients
        )
        outer_product_sum += np.einsum("an,bn->ab", sensitivities, gradients)
        rotation_gradient = np.array(
            [
                outer_product_sum[1, 2] - outer_product_sum[2, 1],
                outer_product_sum[2, 0] - outer_product_sum[0, 2],
                outer_product_sum[0, 1] - outer_product_sum[1, 0],
            ]
        )
        score = np.where(
            squared_norms > 0, ratio * projections, self._initial_scores
        ).sum(dtype=float)
        count = max(np.count_nonzero(self.is_valid), 1)
        return (
            score / count,
            2 * rotation_gradient / count,
            2 * translation_gradients.sum(axis=1) / count,
        )

    def compute_normals(self, transform: np.ndarray) -> np.ndarray:
        """Return the moving image's normals at the points; 0 where it has no value."""
        gradients = self._sample_moving(transform)[1]
        return gradients / np.sqrt(dot_columns(gradients, gradients) + self._epsilon)

    def _sample_moving(
        self, transform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the matrix to cell indices, the gradients and the Hessians.

        The gradients are on the axes of the fixed image, and 0 where undefined.
        """
        matrix = np.linalg.solve(self.moving.grid.affine, transform)
        gradients, hessians = self.moving.compute_derivatives(
            transform_points(matrix, self.edges.points)
        )
        return (
            matrix,
            _apply_linear(matrix.T, np.where(np.isnan(gradients), 0, gradients)),
            hessians,
        )


def fit_rigid(
    edges: EdgePoints, moving: PyramidLevel, start: np.ndarray, rounds: int
) -> np.ndarray:
    """Refine `start` for up to `rounds`, until it changes by under half a cell."""
    for _ in range(rounds):
        previous, start = start, _refine_transform(edges, moving, start)
        if (
            start is previous
            or edges.measure_distance(start, previous) < edges.level.cell_mm / 2
        ):
            break
    return start


def _refine_transform(
    edges: EdgePoints, moving: PyramidLevel, start: np.ndarray
) -> np.ndarray:
    """Run one round of L-BFGS; return `start` itself if the overlap is too small."""
    metric = GradientMetric(edges, moving, start)
    if (count := np.count_nonzero(metric.is_valid)) < MIN_OVERLAP_POINTS:
        return start
    if count < 0.8 * len(edges):  # rotate about the centre of the overlap
        edges = edges.select_points(metric.is_valid)
        metric = GradientMetric(edges, moving, start)
    basis = _INITIAL_STEP_CELLS * edges.motion_basis

    def evaluate_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        rotation, shift = np.split(basis @ x, 2)
        step = make_rigid_transform(rotation, shift, edges.center)
        score, torque, force = metric(start @ step)
        torque = (torque + np.cross(rotation, torque) / 2) / (
            1 + rotation @ rotation / 4
        )
        return score, np.r_[torque, step[:3, :3] @ force] @ basis

    max_iterations = min(max(_EVALUATIONS_PER_ROUND // len(edges), 8), 20)
    x, _ = maximize_objective(
        evaluate_objective, np.zeros(basis.shape[1]), max_iterations
    )
    rotation, shift = np.split(basis @ x, 2)
    return start @ make_rigid_transform(rotation, shift, edges.center)


def make_rigid_transform(
    rotation: np.ndarray, shift: np.ndarray, center: np.ndarray
) -> np.ndarray:
    """Return the (4, 4) matrix of a rotation about `center`, followed by `shift`.

    `rotation` is a vector along the axis, whose length is about the angle in radians.
    """
    x, y, z = rotation / 2
    skew, matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]), np.eye(4)
    # Cayley transform
    matrix[:3, :3] = np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew)
    matrix[:3, 3] = center + shift - matrix[:3, :3] @ center
    return matrix


def _estimate_epsilon(squared_norms: np.ndarray) -> np.float32:
    """Return the constant that is added to `squared_norms` to damp weak gradients."""
    nonzero_norms = squared_norms[squared_norms > 0][::4]
    return np.float32(
        _GRADIENT_EPSILON_FRACTION * np.median(nonzero_norms)
        if len(nonzero_norms)
        else 1
    )


def _apply_linear(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ab,bn->an", matrix[:3, :3].astype(np.float32), vectors)


def dot_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dot products of the columns of two (3, n) arrays."""
    return np.einsum("an,an->n", first, second)


class Similarity(NamedTuple):
    """The median correlation of two images' fine edges, over spatial partitions.

    For noisy, blurred or barely overlapping images, `value` can be low although
    `is_different` is false.
    """

    value: float
    is_different: bool

    @property
    def is_same(self) -> bool:
        return self.value >= _MIN_SIMILARITY


def measure_similarity(
    edges: EdgePoints, moving: PyramidLevel, transform: np.ndarray
) -> Similarity:
    """Measure whether two aligned images show the same anatomy.

    Correlate how their edges change under small shifts. Any two heads agree at the
    scalp, the ventricles and the midline; the median over partitions ignores those, and
    a tumour too.
    """
    fixed_metric = GradientMetric(edges, edges.level, np.eye(4))
    moving_metric = GradientMetric(edges, moving, transform)
    fixed_base, moving_base = edges.normals, moving_metric.compute_normals(transform)
    is_valid = moving_base.any(axis=0)
    if (count := np.count_nonzero(is_valid)) < 4 * MIN_OVERLAP_POINTS:
        return Similarity(0.0, False)
    partitions = _partition_points(
        edges.points[:, is_valid], 4 if count > 12_000 else 3 if count > 2000 else 2
    )
    sums = np.zeros((5, partitions.max() + 1))
    for step in edges.motion_basis[3:].T[edges.motion_basis[3:].any(axis=0)]:
        shift = np.eye(4)
        shift[:3, 3] = (
            step * _PROBE_SHIFT_CELLS * max(moving.cell_mm / edges.level.cell_mm, 1)
        )
        fixed_shifted = fixed_metric.compute_normals(shift)
        moving_shifted = moving_metric.compute_normals(transform @ shift)
        is_valid_shifted = fixed_shifted.any(axis=0) & moving_shifted.any(axis=0)
        fixed_energy = _dot_squared(fixed_base, fixed_base) + _dot_squared(
            fixed_shifted, fixed_shifted
        )
        moving_energy = _dot_squared(moving_base, moving_base) + _dot_squared(
            moving_shifted, moving_shifted
        )
        covariance = (
            _dot_squared(fixed_base, moving_base)
            + _dot_squared(fixed_shifted, moving_shifted)
            - _dot_squared(fixed_base, moving_shifted)
            - _dot_squared(fixed_shifted, moving_base)
        )
        terms = (
            covariance,
            fixed_energy - 2 * _dot_squared(fixed_base, fixed_shifted),
            moving_energy - 2 * _dot_squared(moving_base, moving_shifted),
            fixed_energy,
            moving_energy,
        )
        sums += [
            np.bincount(partitions, (term * is_valid_shifted)[is_valid])
            for term in terms
        ]
    sums[1:] = np.maximum(sums[1:], 1e-9)
    detail = np.median(sums[1:3] / sums[3:], axis=1)
    value = float(np.median(sums[0] / np.sqrt(sums[1] * sums[2])))
    has_thick_slices = (
        max(*edges.level.grid.spacing, *moving.grid.spacing) > _THICK_SLICE_MM
    )
    min_spread_mm = np.sqrt(
        max(np.linalg.eigvalsh(np.cov(edges.points[:, is_valid]))[0], 0)
    )
    is_different = (
        value < (_MIN_THICK_SLICE_SIMILARITY if has_thick_slices else _MIN_SIMILARITY)
        and count >= _MIN_CONCLUSIVE_POINTS
        and min_spread_mm > _MIN_SPREAD_CELLS * edges.level.cell_mm
        and _DETAIL_RANGE[0] < detail.min() <= detail.max() < _DETAIL_RANGE[1]
    )
    return Similarity(value, bool(is_different))


def _dot_squared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return dot_columns(first, second) ** 2


def _partition_points(points: np.ndarray, bins_per_axis: int) -> np.ndarray:
    """Assign `points` to ``bins_per_axis ** 3`` boxes with equal point counts."""
    partitions, rank = np.zeros(points.shape[1], int), np.arange(points.shape[1])
    for axis, coordinates in enumerate(points, 1):
        order = np.argsort(partitions * (np.ptp(coordinates) + 1.0) + coordinates)
        partitions[order] = rank * bins_per_axis**axis // len(rank)
    return partitions
