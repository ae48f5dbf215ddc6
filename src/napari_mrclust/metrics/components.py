"""The 26-connected components of a label map of any size, and their geometry.

Components are found from runs: maximal spans of one label along x. The map is read
once, in slabs along z, and only the last plane's runs are carried to the next slab.
Each run gets a provisional id; a union-find forest maps those ids to components.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.grid import Grid
from ..core.jit import jit
from ..core.memory import TILE_VOXELS
from ..core.progress import check_cancelled
from ..core.raster import Source, get_chunk_shape, read_region
from ..core.regions import Region, get_full_region
from ..core.sparse import expand_runs
from ..engine.tasks import stream_tasks
from ..engine.tiles import list_tiles

ROW, START, STOP, GROUP, ID = range(5)
"""The columns of a table of runs. ``ROW`` holds ``z * height + y``."""
_MAX_CACHED_HULL_VERTICES = 2**22
"""Maximum number of hull vertices kept in memory; above it, computing diameters reads
the map again.
"""
_SUM_COLUMN_COUNT = 4
"""Number of leading columns of the `_accumulate_runs` table that are sums."""
_STATISTIC_COLUMN_COUNT = 12
"""Total number of columns of the `_accumulate_runs` table."""


@dataclass(frozen=True, eq=False)
class Components:
    """Connected components of a label map, largest first; see `find_components`.

    Attributes
    ----------
    label
        Each component's value in the map; 1 if several labels were joined.
    voxels
        Each component's voxel count.
    centroid
        (component, 3): the mean (z, y, x) index, which may lie outside the component.
    interior_voxel
        (component, 3): the central voxel of the component's longest run.
    bounds
        (component, 3, 2): the start and stop of the bounding box along each axis.
    """

    grid: Grid
    label: np.ndarray
    voxels: np.ndarray
    centroid: np.ndarray
    interior_voxel: np.ndarray
    bounds: np.ndarray
    _source: _GroupedLabels
    _component_by_id: np.ndarray
    """The component index of each provisional id; -1 if `take` excluded it."""
    _hull_vertices: np.ndarray | None
    """The hull vertices of every provisional id; None if there were too many."""

    def __len__(self) -> int:
        return len(self.voxels)

    @property
    def position(self) -> np.ndarray:
        """(component, 3): the centroid as (x, y, z) in scanner mm (RAS)."""
        affine = self.grid.affine
        return (self.centroid[:, None, ::-1] * affine[:3, :3]).sum(2) + affine[:3, 3]

    def compute_diameters(self) -> np.ndarray:
        """Return the maximum 3D diameter of each component, in mm."""
        if self._hull_vertices is not None:
            return _compute_diameters(
                self._select_rows(self._hull_vertices, 0), len(self), self.grid.affine
            )
        points = []

        def add_slab(_: slice, runs: np.ndarray) -> None:
            selected_runs = _sort_by_id(self._select_rows(runs, ID))
            points.append(_find_hull_vertices(selected_runs, self.grid.shape[1]))

        _label_runs(self._source, add_slab)
        return _compute_diameters(np.concatenate(points), len(self), self.grid.affine)

    def get_columns(self) -> dict[str, Any]:
        """Return table columns of size, diameter, centroid and interior voxel."""
        return {
            "voxels": self.voxels,
            "mL": self.voxels * self.grid.voxel_ml,
            "diameter mm": self.compute_diameters(),
            **{f"{a} mm": p for a, p in zip("xyz", self.position.T, strict=True)},
            **{
                f"voxel {a}": i
                for a, i in zip("zyx", self.interior_voxel.T, strict=True)
            },
        }

    def take(self, selection: np.ndarray | Sequence[int] | slice) -> Components:
        """Return the components in `selection`: a boolean mask, indices or a slice."""
        indices = np.arange(len(self))[selection]
        new_indices = np.full(len(self) + 1, -1)
        new_indices[indices] = np.arange(len(indices))
        names = ("label", "voxels", "centroid", "interior_voxel", "bounds")
        fields = {name: getattr(self, name)[indices] for name in names}
        return replace(
            self, **fields, _component_by_id=new_indices[self._component_by_id]
        )

    def with_source(self, labels: Source) -> Components:
        """Return the same components, reading from `labels`, a copy of their map."""
        return replace(self, _source=replace(self._source, labels=labels))

    def sum_maps(self, *maps: Source) -> np.ndarray:
        """Return the (map, component) sums of `maps`, in one pass."""
        total = np.zeros((len(maps), len(self)))

        def add_slab(
            region: Region, flat_indices: np.ndarray, component_indices: np.ndarray
        ) -> None:
            for row, source in zip(total, maps, strict=True):
                row += np.bincount(
                    component_indices,
                    read_region(source, region).take(flat_indices),
                    len(self),
                )

        self._for_each_slab(add_slab)
        return total

    def count_labels(self, labels: Source, size: int) -> np.ndarray:
        """Return each component's histogram of `labels`, with `size` bins from 0."""
        total = np.zeros((len(self), size), np.int64)

        def add_slab(
            region: Region, flat_indices: np.ndarray, component_indices: np.ndarray
        ) -> None:
            np.add.at(
                total,
                (
                    component_indices,
                    read_region(labels, region).take(flat_indices).astype(int),
                ),
                1,
            )

        self._for_each_slab(add_slab)
        return total

    def get_flat_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted flat indices of all voxels, and the component of each."""
        plane_size, blocks = np.prod(self.grid.shape[1:]), [np.empty((2, 0), np.int64)]
        self._for_each_slab(
            lambda slab, flat_indices, component_indices: blocks.append(
                np.array([flat_indices + slab[0].start * plane_size, component_indices])
            )
        )
        flat_indices, component_indices = np.hstack(blocks)
        return flat_indices, component_indices

    def find_containing(self, voxels: Sequence[Sequence[int]]) -> np.ndarray:
        """Return the component at each (z, y, x) index in `voxels`; -1 for none."""
        shape, containing = self.grid.shape, np.full(len(voxels), -1)
        targets = np.array([np.ravel_multi_index(v, shape) for v in voxels], np.int64)

        def search_slab(
            slab: Region, flat_indices: np.ndarray, component_indices: np.ndarray
        ) -> None:
            slab_targets = targets - slab[0].start * shape[1] * shape[2]
            positions = flat_indices.searchsorted(slab_targets).clip(
                max=len(flat_indices) - 1
            )
            np.copyto(
                containing,
                component_indices[positions],
                where=flat_indices[positions] == slab_targets,
            )

        if len(voxels):
            self._for_each_slab(search_slab)
        return containing

    def _select_rows(self, table: np.ndarray, column: int) -> np.ndarray:
        """Keep these components' rows, replacing the id in `column` by the index."""
        component_indices = self._component_by_id[table[:, column]]
        selected = table.compress(component_indices >= 0, axis=0)
        selected[:, column] = component_indices[component_indices >= 0]
        return selected

    def _for_each_slab(
        self, callback: Callable[[Region, np.ndarray, np.ndarray], None]
    ) -> None:
        """Call ``callback(region, flat_indices, component_indices)`` for each slab."""
        _, height, width = self.grid.shape

        def visit_slab(planes: slice, all_runs: np.ndarray) -> None:
            runs = self._select_rows(all_runs, ID)
            if len(runs):
                sizes = runs[:, STOP] - runs[:, START]
                rows = runs[:, ROW] - planes.start * height
                flat_indices = expand_runs(rows * width + runs[:, START], sizes)
                component_indices = runs[:, ID].repeat(sizes)
                callback(
                    (planes, *get_full_region((height, width))),
                    flat_indices,
                    component_indices,
                )

        _label_runs(self._source, visit_slab)


def find_components(
    labels: Source, grid: Grid, of: Sequence[int] | None = None
) -> Components:
    """Find the components of `labels` in one pass, with a few planes in memory.

    Parameters
    ----------
    labels
        Non-negative integers or booleans, in any kind of array on `grid`.
    of
        Labels to treat as one region. By default each nonzero label has its own
        components.
    """
    groups = None
    if of is not None:
        groups = np.isin(np.arange(max(of, default=0) + 2), of).view(np.uint8)
    source, height = _GroupedLabels(labels, groups), grid.shape[1]
    statistics, vertex_count = np.zeros((0, _STATISTIC_COLUMN_COUNT), np.int64), 0
    points: list[np.ndarray] = []

    def accumulate_slab(_: slice, runs: np.ndarray) -> None:
        nonlocal statistics, vertex_count
        if (count := runs[:, ID].max(initial=-1) + 1) > len(statistics):
            statistics = np.pad(statistics, ((0, 2 * count - len(statistics)), (0, 0)))
        _accumulate_runs(runs, *grid.shape, statistics)
        if vertex_count <= _MAX_CACHED_HULL_VERTICES:
            points.append(_find_hull_vertices(_sort_by_id(runs), height))
            vertex_count += len(points[-1])

    component_indices = _label_runs(source, accumulate_slab)
    total = np.zeros(
        (_STATISTIC_COLUMN_COUNT, component_indices.max(initial=-1) + 1), np.int64
    )
    for column, row in enumerate(total):
        reducer = np.add if column < _SUM_COLUMN_COUNT else np.maximum
        reducer.at(row, component_indices, statistics[: len(component_indices), column])
    voxels, *moments = total[:_SUM_COLUMN_COUNT]
    label, *extremes, key = total[_SUM_COLUMN_COUNT:]
    components = Components(
        grid,
        label,
        voxels,
        (np.array(moments) / (2 * voxels)).T,
        np.column_stack(np.unravel_index(-key % np.prod(grid.shape), grid.shape)),
        np.stack(
            [grid.shape - np.transpose(extremes[:3]), np.transpose(extremes[3:])],
            axis=2,
        ),
        source,
        component_indices,
        np.concatenate(points) if vertex_count <= _MAX_CACHED_HULL_VERTICES else None,
    )
    return components.take(np.argsort(-voxels, kind="stable"))


def _sort_by_id(runs: np.ndarray) -> np.ndarray:
    """Sort `runs` stably by id, using packed integer keys, which beats `argsort`."""
    count = max(len(runs), 1)
    keys = np.sort(runs[:, ID] * count + np.arange(len(runs)))
    return runs.take(keys % count, axis=0)


@jit
def _accumulate_runs(
    runs: np.ndarray, depth: int, height: int, width: int, sums: np.ndarray
) -> None:
    """Accumulate each run into ``sums[id]``, in exact integer arithmetic.

    The first columns are sums: the voxel count, and twice the z, y and x indices. The
    others are maxima: the label; the minimum z, y and x, measured from the far side;
    the three stops; and a key that is largest for the first longest run and encodes the
    flat index of its center.
    """
    for i in range(len(runs)):
        run_id, row = runs[i, ID], runs[i, ROW]
        (z, y), x, stop = divmod(row, height), runs[i, START], runs[i, STOP]
        size, twice_center_x = stop - x, x + stop - 1
        key = size * depth * height * width - (row * width + twice_center_x // 2)
        sum_terms = size, 2 * z * size, 2 * y * size, twice_center_x * size
        label, stops = runs[i, GROUP], (z + 1, y + 1, stop)
        max_terms = (label, depth - z, height - y, width - x, *stops, key)
        for c in range(_SUM_COLUMN_COUNT):
            sums[run_id, c] += sum_terms[c]
        for c in range(_STATISTIC_COLUMN_COUNT - _SUM_COLUMN_COUNT):
            sums[run_id, _SUM_COLUMN_COUNT + c] = max(
                sums[run_id, _SUM_COLUMN_COUNT + c], max_terms[c]
            )


@dataclass(frozen=True, eq=False)
class _GroupedLabels:
    """A label map read as ``groups[label]``; equal nonzero groups connect."""

    labels: Source
    groups: np.ndarray | None

    def read(self, region: Region) -> np.ndarray:
        values = read_region(self.labels, region)
        if values.dtype == bool:
            values = values.view(np.uint8)
        return values if self.groups is None else self.groups.take(values, mode="clip")


def _label_runs(
    source: _GroupedLabels, consume: Callable[[slice, np.ndarray], None]
) -> np.ndarray:
    """Assign provisional ids to runs, calling ``consume(z_range, runs)`` per slab.

    Return the component index of each id, numbered in order of first voxel.
    """
    height = source.labels.shape[1]
    parents, id_count = np.empty(0, np.int64), 0
    last_plane_runs = np.empty((0, 5), np.int64)

    def label_slab(planes: slice, slab: np.ndarray) -> None:
        nonlocal parents, id_count, last_plane_runs
        runs = np.concatenate(
            [last_plane_runs, _extract_runs(slab, planes.start * height)]
        )
        if id_count + len(runs) > len(parents):
            parents = np.pad(parents, (0, id_count + len(runs)))
        id_count = _link_runs(runs, len(last_plane_runs), height, parents, id_count)
        runs = runs[len(last_plane_runs) :]
        last_plane_runs = runs[
            np.searchsorted(runs[:, ROW], (planes.stop - 1) * height) :
        ]
        consume(planes, runs)

    _stream_slabs(source, label_slab)
    roots = parents[:id_count]
    while not np.array_equal(roots, grandparents := roots[roots]):
        roots = grandparents
    return (np.cumsum(roots == np.arange(id_count)) - 1)[roots]


def _stream_slabs(
    source: _GroupedLabels, consume: Callable[[slice, np.ndarray], None]
) -> None:
    """Call ``consume(z_range, slab)`` in z order, reading `source` in its own tiles."""
    _, height, width = shape = tuple(source.labels.shape)
    regions = list_tiles(shape, get_chunk_shape(source.labels))
    pending_regions = iter(regions)
    slab_depth = max(2 * TILE_VOXELS // (height * width), 1)
    band = np.empty(0)

    def assemble_band(values: np.ndarray) -> None:
        nonlocal band
        z, y, x = next(pending_regions)
        if y.start == x.start == 0:
            band = np.empty((len(values), height, width), values.dtype)
        band[:, y, x] = values
        if (y.stop, x.stop) == (height, width):
            for start in range(z.start, z.stop, slab_depth):
                check_cancelled()
                slab = band[start - z.start :][:slab_depth]
                consume(slice(start, start + len(slab)), slab)

    stream_tasks(source.read, regions, "Finding parts", assemble_band)


def _extract_runs(slab: np.ndarray, first_row: int) -> np.ndarray:
    """Return the (run, 5) table of the nonzero runs in `slab`, with ``ID`` unset."""
    width, values = slab.shape[2], slab.reshape(-1)
    is_run_start = np.empty(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_run_start[1:-1])
    is_run_start[::width] = True
    edges = np.flatnonzero(is_run_start)
    foreground = np.flatnonzero(values[edges[:-1]])
    starts = edges[foreground]
    runs = np.empty((len(foreground), 5), np.int64)
    rows = starts // width
    runs[:, ROW], runs[:, GROUP] = rows + first_row, values[starts]
    runs[:, START] = starts - rows * width
    runs[:, STOP] = edges[foreground + 1] - rows * width
    return runs


@jit
def _link_runs(
    runs: np.ndarray, linked_count: int, height: int, parents: np.ndarray, id_count: int
) -> int:
    """Assign ids to ``runs[linked_count:]``, uniting touching runs in `parents`.

    Four earlier rows can touch a run under 26-connectivity; each has a cursor that only
    advances. Return the new `id_count`.
    """
    cursors = np.zeros(4, np.int64)
    for i in range(linked_count, len(runs)):
        row, start, stop = runs[i, ROW], runs[i, START], runs[i, STOP]
        y, run_root = row % height, -1
        for k in range(4):
            dy = k - 1 if k < 3 else -1
            if y + dy < 0 or y + dy >= height:
                continue
            neighbor_row, j = row + dy - (height if k < 3 else 0), cursors[k]
            while runs[j, ROW] < neighbor_row or (
                runs[j, ROW] == neighbor_row and runs[j, STOP] < start
            ):
                j += 1
            cursors[k] = j
            while j < i and runs[j, ROW] == neighbor_row and runs[j, START] <= stop:
                if runs[j, GROUP] == runs[i, GROUP]:
                    root = runs[j, ID]
                    while parents[root] != root:
                        parents[root] = parents[parents[root]]
                        root = parents[root]
                    if run_root < 0:
                        run_root = root
                    elif root < run_root:
                        parents[run_root] = root
                        run_root = root
                    else:
                        parents[root] = run_root
                j += 1
        if run_root < 0:
            run_root = parents[id_count] = id_count
            id_count += 1
        runs[i, ID] = run_root
    return id_count


def _find_hull_vertices(runs: np.ndarray, height: int) -> np.ndarray:
    """Return the (n, 4) id, z, y and x of the voxels that can end a diameter.

    They are the vertices of each id's convex hull in each plane. `runs` must be sorted
    by id, then by position.
    """
    points = np.empty((2 * len(runs), 4), np.int64)
    points = points[: _write_convex_hulls(runs, height, points)]
    return points.astype(np.int32 if points.max(initial=0) < 2**31 else np.int64)


def _compute_diameters(
    points: np.ndarray, count: int, affine: np.ndarray
) -> np.ndarray:
    """Return the diameter in mm of `count` components, from their hull vertices.

    This is the maximum 3D diameter of radiomics: the largest distance between two voxel
    face centers, which are the vertices of a marching-cubes mesh.
    """
    axis_vectors = np.ascontiguousarray(affine[:3, 2::-1].T)
    component = points[:, 0].astype(np.intp)
    z, y, x = points[:, 1:].T.astype(float, order="C")
    coordinates = np.array([z * a + y * b + x * c for a, b, c in axis_vectors.T])
    sizes = np.bincount(component, minlength=count)
    centered = [
        p - (np.bincount(component, p, count) / sizes).take(component)
        for p in coordinates
    ]
    radii = np.sqrt(sum(offset * offset for offset in centered))
    order = np.argsort(component - radii / (2 * np.max(radii, initial=1)))
    faces = np.concatenate([axis_vectors, -axis_vectors]) / 2
    face_offsets = np.unique((faces[:, None] + faces).reshape(-1, 3), axis=0)
    lengths = np.zeros(count)
    max_face_offset = np.linalg.norm(axis_vectors, axis=1).max()
    _find_max_distances(
        component[order],
        coordinates.take(order, 1),
        radii[order],
        face_offsets,
        max_face_offset,
        lengths,
    )
    return lengths


@jit
def _write_convex_hulls(runs: np.ndarray, height: int, out: np.ndarray) -> int:
    """Write hull vertices to `out` by Andrew's monotone chain; return their count.

    One chain follows the starts of the runs, and a second follows their ends.
    """
    count = 0
    for side in (-1, 1):
        chain_start = count
        for i in range(len(runs)):
            run_id, (z, y) = runs[i, ID], divmod(runs[i, ROW], height)
            x = runs[i, START] if side < 0 else runs[i, STOP] - 1
            if count > chain_start and (
                out[count - 1, 0] != run_id or out[count - 1, 1] != z
            ):
                chain_start = count
            if count > chain_start and out[count - 1, 2] == y:  # same row as before
                if side < 0:
                    continue
                count -= 1
            while count - chain_start > 1:
                y0, x0 = out[count - 2, 2], out[count - 2, 3]
                y1, x1 = out[count - 1, 2], out[count - 1, 3]
                if side * ((x1 - x0) * (y - y0) - (x - x0) * (y1 - y0)) > 0:
                    break
                count -= 1
            out[count, 0], out[count, 1] = run_id, z
            out[count, 2], out[count, 3] = y, x
            count += 1
    return count


@jit
def _find_max_distances(
    component: np.ndarray,
    coordinates: np.ndarray,
    radii: np.ndarray,
    face_offsets: np.ndarray,
    max_face_offset: float,
    out: np.ndarray,
) -> None:
    """Write each component's largest distance between two face centers to `out`.

    Points are sorted by component, then by decreasing distance `radii` from its center,
    so the triangle inequality prunes most pairs.
    """
    for i in range(len(component)):
        best = out[component[i]]
        for j in range(i, len(component)):
            if (
                component[j] != component[i]
                or radii[i] + radii[j] + max_face_offset <= best
            ):
                break
            a = coordinates[0, i] - coordinates[0, j]
            b = coordinates[1, i] - coordinates[1, j]
            c = coordinates[2, i] - coordinates[2, j]
            if (
                best > max_face_offset
                and a * a + b * b + c * c <= (best - max_face_offset) ** 2
            ):
                continue
            for k in range(len(face_offsets)):
                du, dv, dw = face_offsets[k, 0], face_offsets[k, 1], face_offsets[k, 2]
                u, v, w = a + du, b + dv, c + dw
                best = max(best, np.sqrt(u * u + v * v + w * w))
        out[component[i]] = best
