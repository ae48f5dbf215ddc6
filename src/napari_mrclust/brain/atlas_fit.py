"""The saved registration of the atlas to one scan, and the priors that it gives."""

import base64
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Annotated

import numpy as np
from annotated_types import Interval

from ..core.raster import Raster, Source
from ..core.records import Axes, Floats
from ..model.tissue_rule import Anatomy
from ..preprocess.scan import Estimate, Quality
from ..spatial.registration import ControlGrid, transform_points
from . import atlas
from .structures import make_structure_map

WARP_GRID = ControlGrid(np.array([-80.0, -120.0, -88.0]), (24, 27, 24), 8.0)
_WARP_UNITS_PER_MM = 100
_MIN_FULL_COVERAGE = 0.99
"""A scan that covers a smaller fraction of the brain gets a quality warning."""
_MIN_ACCEPTABLE_MATCH, _FULL_WEIGHT_MATCH = 0.07, 0.14
"""`AtlasFit.match` in nats: below the first it gets a quality warning, and from the
second the priors have their full weight.
"""

Fraction = Annotated[float, Interval(ge=0, le=1)]


class AtlasFit(Anatomy, kind="atlas fit"):
    """The transform from a scan's voxel indices to MNI space.

    Attributes
    ----------
    affine
        From (z, y, x, 1) indices to (z, y, x) in mm.
    warp
        The further displacement at each node of `WARP_GRID`; see `encode_warp`.
    match
        The quality of the registration; see `Pose`.
    coverage, channel_coverage
        The fraction of the brain that all channels cover, and that each one does.
    sided
        Whether the header distinguishes left from right.
    """

    affine: Annotated[Floats, Axes("axis", "term")]
    warp: str
    match: float
    coverage: Fraction
    channel_coverage: tuple[Fraction, ...]
    sided: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.affine.shape != (3, 4) or self._displacements.size != 3 * prod(
            WARP_GRID.shape
        ):
            raise ValueError(
                f"affine must have shape (3, 4) and warp {WARP_GRID.shape} nodes, got "
                f"shape {self.affine.shape} and {self._displacements.size // 3} nodes"
            )
        if np.abs(self.affine).max() > 1e6:
            raise ValueError(f"affine must be within 1e6, got {self.affine.tolist()}")

    @cached_property
    def _displacements(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.warp), "<i2") / np.float32(
            _WARP_UNITS_PER_MM
        )

    def to_mni(self, indices: np.ndarray) -> np.ndarray:
        """Transform (3, n) voxel `indices` to MNI (z, y, x) coordinates in mm."""
        displacements = self._displacements.reshape(3, *WARP_GRID.shape)
        return WARP_GRID.displace_points(
            displacements, transform_points(self.affine, indices)
        )

    def priors(self, indices: np.ndarray) -> np.ndarray:
        return self.get_priors_at_mni(self.to_mni(indices))

    def label_structures(self, tissue_labels: Source) -> Raster:
        return make_structure_map(self, tissue_labels)

    @staticmethod
    def get_priors_at_mni(coordinates: np.ndarray) -> np.ndarray:
        """Return the (4, n) intracranial class priors at MNI `coordinates`."""
        return atlas.load_class_priors("fine").interpolate_at(coordinates)[
            atlas.INTRACRANIAL
        ]

    def downsample_by(self, factors: np.ndarray) -> AtlasFit:
        origin = self.affine @ [*(factors - 1) / 2, 1]
        return replace(self, affine=np.c_[self.affine[:, :3] * factors, origin])

    @property
    def trust(self) -> float:
        return min(max(self.match, 0) / _FULL_WEIGHT_MATCH, 1)

    def assess_quality(self) -> Quality:
        concerns = []
        if self.match < _MIN_ACCEPTABLE_MATCH:
            concerns.append(
                f"The atlas fits poorly ({self.match:.3f}); check the mask and labels."
            )
        if self.coverage < _MIN_FULL_COVERAGE:
            concerns.append(
                f"Only {self.coverage:.0%} of the brain is covered by every channel, "
                "so the volumes are those of that part."
            )
        scores = {"atlas fit": self.match, "coverage": self.coverage}
        return Quality(scores, tuple(concerns))


class NoAtlas(Estimate, kind="no atlas"):
    """Records that the registration of the atlas to a scan failed."""

    def assess_quality(self) -> Quality:
        concern = (
            "The atlas of the human brain does not fit this scan, so only intensities "
            "were used. Check that the mask holds nothing but brain."
        )
        return Quality(concerns=(concern,))


def encode_warp(displacements: np.ndarray) -> str:
    """Encode `displacements` as base64 of little-endian int16, in units of 0.01 mm."""
    return base64.b64encode(
        np.round(displacements * _WARP_UNITS_PER_MM).astype("<i2").tobytes()
    ).decode()
