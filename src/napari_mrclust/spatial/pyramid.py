"""Image pyramids for registration, with B-spline derivatives at any point."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from math import prod

import numpy as np

from ..core.grid import Grid
from ..core.jit import jit, jit_sum
from ..core.raster import Source, get_chunk_shape, read_region, to_row_major
from ..core.regions import Region, Shape, get_region_shape
from ..engine.sampling import count_blocks
from ..engine.tasks import run_tasks
from ..engine.tiles import list_tiles
from .registration import transform_points

_MAX_CELLS = 130**3
"""Maximum cells of the finest level; a head then has cells of 1.5 to 2 mm."""
_MAX_RELATIVE_INTENSITY = 10
"""Intensities are clipped at this multiple of their 98th percentile."""


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """An image downsampled by averaging over cells (blocks of voxels).

    Attributes
    ----------
    values
        Float32, with `fill` at 0 and bright tissue near 1. NaN in cells that are
        mostly `fill` or not finite.
    fill
        The image's padding value, such as the zeros around an extracted brain.
    """

    values: np.ndarray
    grid: Grid
    fill: float

    @classmethod
    def from_source(cls, source: Source, grid: Grid, stage: str) -> PyramidLevel:
        """Compute the finest level of `source` in one pass, reported as `stage`."""
        cell_mm = min(grid.spacing)
        while (
            prod(count_blocks(grid.shape, factors := _get_cell_shape(grid, cell_mm)))
            > _MAX_CELLS
        ):
            cell_mm *= 1.05
        fill, cell_grid = _find_fill_value(source), _make_cell_grid(grid, factors)
        values = np.empty(cell_grid.shape, np.float32)
        regions = list_tiles(
            cell_grid.shape,
            count_blocks(get_chunk_shape(source), factors),
            3 * prod(factors),
        )
        run_tasks(
            partial(_read_cell_means, source, factors, fill),
            regions,
            stage,
            values.__setitem__,
        )
        values -= np.float32(fill)
        magnitudes = np.abs(values.ravel()[:: values.size // 5000 | 1])
        scale = (
            np.quantile(magnitudes[magnitudes > 0], 0.98)
            if (magnitudes > 0).any()
            else 1
        )
        values.clip(
            -_MAX_RELATIVE_INTENSITY * float(scale),
            _MAX_RELATIVE_INTENSITY * float(scale),
            out=values,
        )
        values /= scale
        return cls(values, cell_grid, fill)

    @cached_property
    def cell_mm(self) -> float:
        """The geometric mean of the cell spacing, over axes longer than one cell."""
        spacings = [
            s for s, n in zip(self.grid.spacing, self.grid.shape, strict=True) if n > 1
        ]
        return float(np.exp(np.log(spacings or [1]).mean()))

    @cached_property
    def coarser(self) -> PyramidLevel:
        """The next level, with cells twice as wide."""
        factors = _get_cell_shape(self.grid, 2 * self.cell_mm)
        cell_grid = _make_cell_grid(self.grid, factors)
        values = np.empty(cell_grid.shape, np.float32)
        _average_cells(self.values, np.array(factors), np.float32(np.nan), values)
        return PyramidLevel(values, cell_grid, self.fill)

    @cached_property
    def filled(self) -> PyramidLevel:
        """This level with NaN replaced by 0, so that the outline has a gradient."""
        values = np.where(np.isnan(self.values), np.float32(0), self.values)
        return replace(self, values=values)

    def sample_mask(self, cell_mask: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return `cell_mask` at the (3, n) `points` in mm; False outside the grid."""
        indices = np.rint(transform_points(np.linalg.inv(self.grid.affine), points))[
            ::-1
        ].astype(int)
        inside = ((indices >= 0) & (indices < np.c_[list(cell_mask.shape)])).all(axis=0)
        return cell_mask[tuple(indices * inside)] & inside

    def compute_derivatives(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (3, n) gradient and (3, 3, n) Hessian at (x, y, z) cell `indices`.

        Both are NaN outside the image and next to a NaN cell.
        """
        out = np.empty((4, 3, indices.shape[1]), np.float32)
        _evaluate_spline_derivatives(
            self.values, np.ascontiguousarray(indices, np.float32), out
        )
        return out[0], out[1:]


def _get_cell_shape(grid: Grid, cell_mm: float) -> Shape:
    """Return the voxels per cell of about `cell_mm`, leaving 4+ cells per axis."""
    return tuple(
        max(min(round(cell_mm / spacing), n // 4), 1)
        for spacing, n in zip(grid.spacing, grid.shape, strict=True)
    )


def _make_cell_grid(grid: Grid, factors: Shape) -> Grid:
    """Return `grid` downsampled by `factors`, dropping incomplete cells."""
    zoom = np.diag([*factors[::-1], 1.0])
    zoom[:3, 3] = (np.array(factors[::-1]) - 1) / 2
    shape = tuple(n // factor for n, factor in zip(grid.shape, factors, strict=True))
    return Grid(shape, grid.affine @ zoom)


def _find_fill_value(source: Source) -> float:
    """Return the value of more than four corners of `source`, or else 0."""
    ends = [(slice(0, 1), slice(n - 1, n)) for n in source.shape]
    corners = [read_region(source, corner).item() for corner in product(*ends)]
    values, counts = np.unique(np.array(corners, np.float32), return_counts=True)
    mode = float(values[counts.argmax()])
    return mode if counts.max() > 4 and np.isfinite(mode) else 0.0


def _read_cell_means(
    source: Source, factors: Shape, fill: float, cell_region: Region
) -> np.ndarray:
    region = tuple(
        slice(s.start * factor, s.stop * factor)
        for s, factor in zip(cell_region, factors, strict=True)
    )
    voxels = np.array(to_row_major(read_region(source, region)), np.float32, order="C")
    out = np.empty(get_region_shape(cell_region), np.float32)
    _average_cells(voxels, np.array(factors), np.float32(fill), out)
    return out


@jit
def _average_cells(
    voxels: np.ndarray, factors: np.ndarray, fill: float, out: np.ndarray
) -> None:
    """Write the mean of each cell of `factors` voxels to `out`.

    Voxels that equal `fill` or are not finite are ignored; a cell with a majority of
    them is NaN.
    """
    zero, one, width = np.float32(0), np.float32(1), voxels.shape[2]
    sums, counts = np.empty(width, np.float32), np.empty(width, np.float32)
    min_count = np.float32(factors[0] * factors[1] * factors[2] / 2)
    factor = np.uint64(factors[2])
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(width):
                sums[x] = counts[x] = zero
            for i in range(z * factors[0], (z + 1) * factors[0]):
                for j in range(y * factors[1], (y + 1) * factors[1]):
                    row = voxels[i, j]
                    for x in range(width):
                        is_valid = (row[x] != fill) & (row[x] - row[x] == zero)
                        sums[x] += row[x] if is_valid else zero
                        counts[x] += one if is_valid else zero
            for x in range(out.shape[2]):
                total = count = zero
                for k in range(factor):
                    total += sums[np.uint64(x) * factor + k]
                    count += counts[np.uint64(x) * factor + k]
                out[z, y, x] = (
                    total / count if count >= min_count else np.float32(np.nan)
                )


@jit_sum
def _evaluate_spline_derivatives(
    image: np.ndarray, indices: np.ndarray, out: np.ndarray
) -> None:
    """Write the gradient and Hessian of a quadratic B-spline at `indices` to `out`.

    It smooths equally on and between cells. Linear interpolation does not, which biases
    a registration towards whole-voxel shifts.
    """
    f32, half, zero = np.float32, np.float32(0.5), np.float32(0)
    taps = np.empty((3, 3), np.uint32)
    # By axis and tap: the spline's weights, and those of its derivatives.
    w, d, dd = np.empty((3, 3), f32), np.empty((3, 3), f32), np.array([1, -2, 1], f32)
    for n in range(indices.shape[1]):
        inside = True
        for a in range(3):
            coordinate, length = indices[a, n] + half, image.shape[2 - a]
            if not 0 <= coordinate < length:
                inside = False
                break
            cell = int(coordinate)
            t = coordinate - f32(cell)
            u = f32(1) - t
            taps[a, 0], taps[a, 1] = max(cell - 1, 0), cell
            taps[a, 2] = min(cell + 1, length - 1)
            w[a, 0], w[a, 1], w[a, 2] = half * u * u, half + t * u, half * t * t
            d[a, 0], d[a, 1], d[a, 2] = -u, u - t, t
        gx = gy = gz = xx = yy = zz = xy = xz = yz = zero if inside else f32(np.nan)
        for i in range(3 if inside else 0):
            value = dx = dy = dxx = dyy = dxy = zero
            for j in range(3):
                z, y = taps[2, i], taps[1, j]
                p, q = image[z, y, taps[0, 0]], image[z, y, taps[0, 1]]
                r = image[z, y, taps[0, 2]]
                row_value = w[0, 0] * p + w[0, 1] * q + w[0, 2] * r
                row_slope = d[0, 0] * (p - q) + d[0, 2] * (r - q)
                value, dx = value + w[1, j] * row_value, dx + w[1, j] * row_slope
                dy, dxy = dy + d[1, j] * row_value, dxy + d[1, j] * row_slope
                dxx, dyy = dxx + w[1, j] * (p - q + r - q), dyy + dd[j] * row_value
            gx, gy, gz = gx + w[2, i] * dx, gy + w[2, i] * dy, gz + d[2, i] * value
            xx, yy, zz = xx + w[2, i] * dxx, yy + w[2, i] * dyy, zz + dd[i] * value
            xy, xz, yz = xy + w[2, i] * dxy, xz + d[2, i] * dx, yz + d[2, i] * dy
        out[0, 0, n], out[0, 1, n], out[0, 2, n] = gx, gy, gz
        out[1, 0, n], out[1, 1, n], out[1, 2, n] = xx, xy, xz
        out[2, 0, n], out[2, 1, n], out[2, 2, n] = xy, yy, yz
        out[3, 0, n], out[3, 1, n], out[3, 2, n] = xz, yz, zz
