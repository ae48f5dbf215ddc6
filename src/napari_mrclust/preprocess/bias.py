"""Bias fields: smooth gains whose logarithms are polynomials, and their estimator."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from ..core.jit import jit, jit_sum
from ..core.records import Axes, Floats, Record
from ..core.regions import Region, get_region_shape
from ..engine.masker import Masker

DEGREE = 4
"""Maximum total degree of the polynomials of a `Bias`, unrolled in its kernel."""
_GRAM_TILE_SIZE = 1024
"""Columns that `compute_gram_matrix` processes at a time; sized for the cache."""


class Bias(Record, kind="bias"):
    """Fields whose logarithms are Legendre polynomials over a bounding box.

    A corrected value is ``offset + (value - offset) / field``.

    Attributes
    ----------
    box
        The first and last voxel index along each axis; coordinates are clamped to it.
    limits
        The range of each log field over the measured tissue. The field is clipped to
        it, since polynomials diverge in the empty corners.
    """

    box: Annotated[Floats, Axes("axis", "end")]
    limits: Annotated[Floats, Axes("channel", "end")]
    offset: Annotated[Floats, Axes("channel")]
    coefficients: Annotated[Floats, Axes("channel", "order", "order", "order")]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.box.shape != (3, 2) or self.coefficients.shape[1] != DEGREE + 1:
            raise ValueError(
                f"box must have shape (3, 2) and coefficients degree {DEGREE}, got "
                f"shapes {self.box.shape} and {self.coefficients.shape}"
            )

    def compute_field(self, channel: int, region: Region) -> np.ndarray:
        """Return the float32 field of `channel` over `region`."""
        return np.exp(next(self._iter_log_fields([channel], region)))

    def correct_region(
        self, values: list[np.ndarray], region: Region, masker: Masker
    ) -> list[np.ndarray]:
        """Correct each channel's `values` of the masked voxels in `region`."""
        log_fields = self._iter_log_fields(range(len(values)), region)
        return [
            self.divide_by_field(c, values[c], np.exp(masker.gather_voxels(log_field)))
            for c, log_field in enumerate(log_fields)
        ]

    def evaluate_at(self, indices: np.ndarray) -> np.ndarray:
        """Return the (channel, n) fields at (3, n) voxel `indices`."""
        coefficients = self.coefficients[:, *list_terms(DEGREE).T]
        log_fields = combine_rows(coefficients, evaluate_box_basis(indices, self.box))
        return np.exp(log_fields.clip(self.limits[:, :1], self.limits[:, 1:]))

    def divide_by_field(
        self, channel: int, values: np.ndarray, field: np.ndarray
    ) -> np.ndarray:
        """Return the `values` of `channel` as float32, corrected for `field`."""
        offset = np.float32(self.offset[channel])
        if offset == 0:
            return np.divide(values, field, dtype=np.float32)
        shifted = np.subtract(values, offset, dtype=np.float32)
        return np.divide(shifted, field, dtype=np.float32) + offset

    def _iter_log_fields(
        self, channels: Iterable[int], region: Region
    ) -> Iterator[np.ndarray]:
        indices = [np.arange(s.start, s.stop) for s in region]
        coordinates = _normalize_coordinates(indices, self.box)
        tables = [legendre.legvander(axis, DEGREE).T for axis in coordinates]
        for c in channels:
            log_field, series = (
                np.empty(get_region_shape(region), np.float32),
                self.coefficients[c],
            )
            limits = self.limits[c].astype(np.float32)
            _evaluate_series(series.astype(np.float32), *tables, *limits, log_field)
            yield log_field


class Linearization(NamedTuple):
    """The weighted least-squares problem that an intensity model poses to the fields.

    Attributes
    ----------
    weights, weighted_residuals
        (channel, voxel): each voxel's precision, and that times the log gain that the
        current field leaves unexplained.
    responsibilities, centers
        (class, voxel) and (class, channel). If set, each step also estimates a gain
        for each class, and applies it to `centers` in place.
    """

    weights: np.ndarray
    weighted_residuals: np.ndarray
    responsibilities: np.ndarray | None = None
    centers: np.ndarray | None = None


def fit_log_fields(
    linearize_model: Callable[[np.ndarray, int], Linearization],
    basis: np.ndarray,
    initial_coefficients: np.ndarray,
    penalties: Iterable[np.ndarray],
) -> np.ndarray:
    """Return the (channel, term) coefficients of log fields, by Gauss-Newton steps.

    Parameters
    ----------
    linearize_model
        Takes the current (channel, voxel) log fields and the iteration index, updates
        the caller's intensity model, and returns the problem for the next step.
    basis
        (term, voxel); its dtype sets the precision.
    penalties
        One array per iteration: the ridge penalty of each term and then of each class
        gain, as a fraction of the total weight.
    """
    coefficients, term_count = initial_coefficients.copy(), len(basis)
    for iteration, penalty in enumerate(penalties):
        problem = linearize_model(combine_rows(coefficients, basis), iteration)
        design = basis
        if problem.responsibilities is not None:
            design = np.concatenate([basis, problem.responsibilities])
        for channel, weights in enumerate(problem.weights):
            if design.dtype == np.float32:
                gram = compute_gram_matrix(design, weights)
            else:
                gram = np.einsum("an,bn->ab", design * weights, design)
            ridge = weights.sum() * penalty + 1e-9
            gradient = np.einsum("tn,n->t", design, problem.weighted_residuals[channel])
            current = np.pad(coefficients[channel], (0, len(design) - term_count))
            step = np.linalg.solve(gram + np.diag(ridge), gradient - ridge * current)
            coefficients[channel] += step[:term_count]
            if problem.centers is not None:
                problem.centers[:, channel] *= 1 + step[term_count:]
    return coefficients


def list_terms(degree: int) -> np.ndarray:
    """Return the (term, axis) degrees of 3D terms up to `degree`, constant first."""
    return np.argwhere(np.indices((degree + 1,) * 3).sum(axis=0) <= degree)


def evaluate_basis(
    coordinates: Iterable[np.ndarray],
    terms: np.ndarray,
    vandermonde: Callable[[np.ndarray, int], np.ndarray],
) -> np.ndarray:
    """Return the (term, n) values of `terms` at (3, n) `coordinates` of about -1 to 1.

    `vandermonde` selects the polynomial family, such as NumPy's ``legvander``.
    """
    z, y, x = (vandermonde(axis, terms.max()).T for axis in coordinates)
    return np.array([z[i] * y[j] * x[k] for i, j, k in terms], np.float32)


def evaluate_box_basis(indices: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the (term, n) basis of a `Bias` over `box` at (3, n) voxel `indices`."""
    coordinates = _normalize_coordinates(indices, box)
    return evaluate_basis(coordinates, list_terms(DEGREE), legendre.legvander)


def combine_rows(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``weights @ rows`` without BLAS, whose threads stall on a busy machine."""
    return np.einsum("ct,tn->cn", weights.astype(rows.dtype), rows)


def _normalize_coordinates(
    indices: Iterable[np.ndarray], box: np.ndarray
) -> list[np.ndarray]:
    """Map each axis's voxel `indices` to float32, from -1 to 1 across `box`."""
    return [
        ((2 * index - first - last) / max(last - first, 1)).astype("f4").clip(-1, 1)
        for index, (first, last) in zip(indices, box, strict=True)
    ]


@jit_sum
def compute_gram_matrix(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ``(rows * weights) @ rows.T`` for float32 `rows`.

    BLAS rounds this product differently for each thread count, which would make labels
    depend on the machine; and its thread count can be limited only process-wide.
    """
    row_count, column_count = rows.shape
    out, scaled = (
        np.zeros((row_count + 3, row_count + 3)),
        np.empty((2, _GRAM_TILE_SIZE), np.float32),
    )
    # Compute 2 x 4 output blocks per iteration: the loop is bound by memory loads.
    for first in range(0, column_count, _GRAM_TILE_SIZE):
        start, size = (
            np.uint64(first),
            np.uint64(min(_GRAM_TILE_SIZE, column_count - first)),
        )
        for a in range(0, row_count, 2):
            for j in range(2):
                for i in range(size):
                    scaled[j, i] = (
                        rows[min(a + j, row_count - 1), start + i] * weights[start + i]
                    )
            for b in range(0, a + 2, 4):
                b1, b2, b3 = (
                    min(b + 1, row_count - 1),
                    min(b + 2, row_count - 1),
                    min(b + 3, row_count - 1),
                )
                s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = np.float32(0)
                for i in range(size):
                    u, v = scaled[0, i], scaled[1, i]
                    r0, r1 = rows[b, start + i], rows[b1, start + i]
                    r2, r3 = rows[b2, start + i], rows[b3, start + i]
                    s0, s1, s2, s3 = s0 + u * r0, s1 + u * r1, s2 + u * r2, s3 + u * r3
                    t0, t1, t2, t3 = t0 + v * r0, t1 + v * r1, t2 + v * r2, t3 + v * r3
                for j, total in enumerate((s0, s1, s2, s3, t0, t1, t2, t3)):
                    out[a + j // 4, b + j % 4] += total
    for a in range(row_count):
        for b in range(a):
            out[b, a] = out[a, b]
    return out[:row_count, :row_count]


@jit
def _evaluate_series(
    coefficients: np.ndarray,
    z: np.ndarray,
    y: np.ndarray,
    x: np.ndarray,
    low: float,
    high: float,
    out: np.ndarray,
) -> None:
    """Sum a series into `out` axis by axis, at five products a voxel.

    `z`, `y` and `x` are (degree, index) tables; the sum is clipped to `low` and `high`.
    """
    plane, line = np.zeros((5, 5), np.float32), np.zeros(5, np.float32)
    for i in range(out.shape[0]):
        for b in range(5):
            for a in range(5):
                plane[b, a] = 0
                for d in range(5):
                    plane[b, a] += coefficients[d, b, a] * z[d, i]
        for j in range(out.shape[1]):
            for a in range(5):
                line[a] = 0
                for b in range(5):
                    line[a] += plane[b, a] * y[b, j]
            c0, c1, c2, c3, c4 = line[0], line[1], line[2], line[3], line[4]
            for k in range(out.shape[2]):
                value = c0 + c1 * x[1, k] + c2 * x[2, k] + c3 * x[3, k] + c4 * x[4, k]
                value = value if value > low else low
                out[i, j, k] = value if value < high else high
