"""Spatial heterogeneity of classes: components, borders, entropy and ITH score."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.grid import Grid
from ..core.raster import Source, get_chunk_shape, read_region
from ..core.regions import Region, get_region_shape
from ..engine.tasks import stream_tasks
from ..engine.tiles import list_tiles
from .components import Components

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Heterogeneity:
    """The spatial pattern of a result's classes.

    Attributes
    ----------
    labels, names
        Of the classes, in the order of the other attributes.
    voxels, parts, largest
        For each class: its voxel count, its number of 26-connected components, and
        the voxel count of the largest.
    areas
        (class, class): the mm² of voxel faces that two classes share.

    Examples
    --------
    >>> heterogeneity = result.heterogeneity()
    >>> heterogeneity.per_class
    >>> heterogeneity.borders.loc[1, 2]  # mm² between classes 1 and 2
    """

    labels: np.ndarray
    names: tuple[str, ...]
    voxels: np.ndarray
    parts: np.ndarray
    largest: np.ndarray
    areas: np.ndarray
    voxel_ml: float

    @classmethod
    def from_components(
        cls,
        components: Components,
        areas: np.ndarray,
        labels: np.ndarray,
        names: Sequence[str],
    ) -> Heterogeneity:
        """Summarize the `components` and border `areas` of all classes."""
        rows = np.searchsorted(labels, components.label)
        voxels, largest = np.zeros((2, len(labels)), np.int64)
        np.add.at(voxels, rows, components.voxels)
        np.maximum.at(largest, rows, components.voxels)
        component_counts, voxel_ml = (
            np.bincount(rows, minlength=len(labels)),
            components.grid.voxel_ml,
        )
        return cls(
            labels, tuple(names), voxels, component_counts, largest, areas, voxel_ml
        )

    @property
    def entropy(self) -> float:
        """The Shannon entropy of the classes' voxel fractions, in bits."""
        fractions = self.voxels[self.voxels > 0] / self.voxels.sum()
        return (
            float((fractions * np.log2(1 / fractions)).sum())
            if len(fractions)
            else np.nan
        )

    @property
    def ith_score(self) -> float:
        """``1 - sum(largest / parts) / voxels``, over the classes that are present.

        It is 0 if every class is connected, and approaches 1 as they fragment.
        """
        if not (present := self.parts > 0).any():
            return np.nan
        connected_voxels = (self.largest[present] / self.parts[present]).sum()
        return float(1 - connected_voxels / self.voxels.sum())

    @property
    def per_class(self) -> pd.DataFrame:
        """A table of each class's component count, largest component and borders."""
        import pandas as pd

        return pd.DataFrame(self.get_columns())

    @property
    def borders(self) -> pd.DataFrame:
        """`areas` as a table, with labels along both sides."""
        import pandas as pd

        labels = pd.Index(self.labels.tolist(), name="label")
        return pd.DataFrame(self.areas, index=labels, columns=labels)

    def get_columns(self) -> dict[str, Any]:
        """Return the columns of `per_class`."""
        borders = zip(self.labels, self.areas, strict=True)
        return {
            "label": self.labels.tolist(),
            "name": list(self.names),
            "parts": self.parts,
            "largest mL": self.largest * self.voxel_ml,
            **{f"border with {label} mm2": areas for label, areas in borders},
        }

    def __repr__(self) -> str:
        return (
            f"Heterogeneity(ith_score={self.ith_score:.3f}, "
            f"entropy={self.entropy:.3f}, parts={self.parts.tolist()})"
        )


def compute_border_areas(labels: Source, grid: Grid, classes: np.ndarray) -> np.ndarray:
    """Return the (class, class) area in mm² of the voxel faces between `classes`."""
    rows = np.zeros(int(classes[-1]) + 1, np.intp)
    rows[classes] = np.arange(1, len(classes) + 1)
    face_counts = np.zeros((3, len(classes) + 1, len(classes) + 1), np.int64)
    regions = list_tiles(grid.shape, get_chunk_shape(labels))
    stream_tasks(
        partial(_count_border_faces, labels, rows),
        regions,
        "Measuring borders",
        face_counts.__iadd__,
    )
    z, y, x = grid.affine[:3, 2::-1].T
    face_areas = np.linalg.norm(
        [np.cross(y, x), np.cross(z, x), np.cross(z, y)], axis=1
    )
    areas = (face_counts[:, 1:, 1:] * face_areas[:, None, None]).sum(axis=0)
    return areas + areas.T


def _count_border_faces(labels: Source, rows: np.ndarray, region: Region) -> np.ndarray:
    """Count the voxels in `region` whose next neighbor has another label.

    Return (axis, class row, neighbor's class row) counts; `rows` maps labels to rows.
    """
    spans = zip(region, labels.shape, strict=True)
    values = read_region(
        labels, tuple(slice(s.start, min(s.stop + 1, n)) for s, n in spans)
    )
    size = rows.max() + 1
    counts = np.zeros((3, size * size), np.int64)
    values = np.ascontiguousarray(values)
    flat, differs, tile_shape = (
        values.reshape(-1),
        np.empty(values.shape, bool),
        get_region_shape(region),
    )
    for axis in range(3) if flat.max() else ():
        stride = prod(values.shape[axis + 1 :])
        np.not_equal(flat[:-stride], flat[stride:], out=differs.reshape(-1)[:-stride])
        for other_axis, n in enumerate(
            tile_shape
        ):  # exclude the halo and the last plane
            first = values.shape[axis] - 1 if other_axis == axis else n
            differs[(slice(None),) * other_axis + (slice(first, None),)] = False
        border_indices = np.flatnonzero(differs)
        pairs = rows.take(flat[border_indices]) * size + rows.take(
            flat[border_indices + stride]
        )
        counts[axis] = np.bincount(pairs, minlength=size * size)
    return counts.reshape(3, size, size)
