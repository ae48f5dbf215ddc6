"""The geometry of a volume: voxel coordinates and the orientation of its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, get_args

import numpy as np

from .errors import InputError
from .regions import Shape

Plane = Literal["axial", "coronal", "sagittal"]
PLANES: tuple[Plane, ...] = get_args(Plane)
"""The plane perpendicular to each axis of an anatomical grid."""

_MATCH_TOLERANCE_VOXELS = 0.01
"""Maximum distance, in voxels, between the corners of two matching grids."""


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of a (z, y, x) array.

    Attributes
    ----------
    shape
        Voxels along (z, y, x).
    affine
        Maps (x, y, z, 1) indices to mm, as nibabel does for the transposed array.
    orientation
        For a grid that came from a header: nibabel's orientation array that maps
        the file's axes to (x, y, z). None for a bare array.
    header
        A NIfTI header holding only the source's geometry, which outputs copy.
    assumed_position
        Whether the file has no scanner coordinates, so that defaults were assumed.
    assumed_ras
        Whether the file has coordinates but no anatomical directions, so that RAS
        was assumed. OME-Zarr outputs then state none either.
    """

    shape: Shape
    affine: np.ndarray
    orientation: np.ndarray | None = None
    header: Any = None
    assumed_position: bool = False
    assumed_ras: bool = False

    @classmethod
    def from_spacing(
        cls,
        shape: Shape,
        spacing: Sequence[float] = (1, 1, 1),
        origin: Sequence[float] = (0, 0, 0),
    ) -> Grid:
        """Return an axis-aligned grid; `spacing` and `origin` are along (z, y, x)."""
        steps = np.asarray(spacing, float)
        if steps.shape != (3,) or not np.all(np.isfinite(steps) & (steps != 0)):
            raise InputError(
                f"spacing needs one voxel size in mm per axis, not {spacing}."
            )
        affine = np.diag([*steps[::-1], 1.0])
        affine[:3, 3] = origin[::-1]
        return cls(tuple(shape), affine)

    @property
    def in_scanner_space(self) -> bool:
        """Whether the affine is in scanner coordinates."""
        return self.orientation is not None

    @property
    def is_anatomical(self) -> bool:
        """Whether the axes are known to run superior, anterior and right."""
        axes = self.affine[:3, :3] / self.spacing[::-1]
        return self.in_scanner_space and bool(
            (np.diag(axes) >= np.abs(axes).max(axis=0) - 0.2).all()
        )

    @property
    def spacing(self) -> tuple[float, ...]:
        """Voxel size in mm along (z, y, x)."""
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0)[::-1].tolist())

    @property
    def origin(self) -> tuple[float, ...]:
        """The coordinates of the first voxel in mm along (z, y, x)."""
        return tuple(self.affine[2::-1, 3].tolist())

    @cached_property
    def voxel_ml(self) -> float:
        """The volume of one voxel in mL."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def tilt_degrees(self) -> float:
        """The largest angle, in degrees, between an axis and the scanner's."""
        cosines = np.abs(np.diag(self.affine)[:3]) / self.spacing[::-1]
        return float(np.degrees(np.arccos(min(cosines.min(), 1))))

    def matches(self, other: Grid) -> bool:
        """Return whether the voxels of `other` coincide with those of this grid."""
        if self.shape != other.shape:
            return False
        corners = np.array(
            [(*c, 1) for c in product(*((0, n) for n in self.shape[::-1]))]
        )
        max_distance = np.abs((self.affine - other.affine) @ corners.T).max()
        return bool(max_distance <= _MATCH_TOLERANCE_VOXELS * min(self.spacing))

    def __str__(self) -> str:
        size = "x".join(str(n) for n in self.shape[::-1])
        voxel = "x".join(f"{s:.3g}" for s in self.spacing[::-1])
        corner = ", ".join(f"{o:.1f}" for o in self.origin[::-1])
        return f"{size} voxels of {voxel} mm from ({corner})"


def as_axis(axis: int | str) -> int:
    """Return the axis index for `axis`, which is an index or a name in `PLANES`."""
    if axis not in (0, 1, 2, *PLANES):
        raise InputError(f"axis should be 0, 1 or 2, or a plane's name, not {axis!r}.")
    return [*PLANES].index(axis) if isinstance(axis, str) else int(axis)
