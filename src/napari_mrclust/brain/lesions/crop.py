"""The bounding box of a brain, on a grid that fits in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ...core.raster import Raster, Source, slice_source
from ...core.regions import (
    Region,
    Shape,
    get_region_shape,
    intersect_regions,
    to_relative,
)
from ...engine.tiles import downsample_nearest, upsample_nearest
from ...preprocess.pipeline import PipelineState
from ...spatial.morphology import Morphology, dilate_mask, erode_mask

PROGRESS_LABEL = "Looking for lesions"
_MAX_VOXELS = 5_000_000
"""Enough for a brain at 1 mm; finer scans are downsampled to bound memory."""
_MARGIN_MM = 6.0


@dataclass(frozen=True, eq=False)
class BrainCrop:
    """The central voxel of each box of `steps` voxels in a `region` of a scan.

    Attributes
    ----------
    images
        The channels in input units, by contrast.
    offsets
        The value of zero signal in each.
    """

    images: Mapping[str, np.ndarray]
    offsets: Mapping[str, float]
    inside: np.ndarray
    spacing: np.ndarray
    region: Region
    steps: Shape

    @classmethod
    def from_state(cls, state: PipelineState, channels: Mapping[str, int]) -> BrainCrop:
        """Crop a scan to its brain; `channels` maps contrasts to channel indices."""
        scan, indices = state.scan, state.mask_sample.get_voxel_indices()
        spacing = np.array(scan.volume.spacing)
        margin = np.ceil(_MARGIN_MM / spacing).astype(int)
        starts = np.maximum(indices.min(axis=1) - margin, 0)
        stops = np.minimum(indices.max(axis=1) + margin + 1, scan.volume.shape)
        region = tuple(map(slice, starts.tolist(), stops.tolist(), strict=True))
        steps = np.ones(3, int)
        while np.prod((stops - starts) / steps) > _MAX_VOXELS:
            steps[
                np.argmin(np.where(steps < stops - starts, steps * spacing, np.inf))
            ] += 1
        read = partial(_read_downsampled, region, tuple(steps.tolist()))
        values = list(map(read, scan.volume.channels.values()))
        return cls(
            {contrast: values[c] for contrast, c in channels.items()},
            {
                contrast: float(scan.scaling.offset[c])
                for contrast, c in channels.items()
            },
            scan.mask.contains_finite(values, list(map(read, scan.mask.arrays))),
            spacing * steps,
            region,
            tuple(steps.tolist()),
        )

    @property
    def morphology(self) -> Morphology:
        return Morphology(self.spacing, self.inside.shape)

    @property
    def voxel_ml(self) -> float:
        return float(self.spacing.prod()) / 1000

    @cached_property
    def inside_indices(self) -> np.ndarray:
        """The (3, n) indices of the voxels inside."""
        return np.array(np.nonzero(self.inside))

    def get_downsampling_slices(self, spacing_mm: float) -> Region:
        """Return the slices that downsample a map to about `spacing_mm`."""
        factors = np.clip(
            np.round(spacing_mm / self.spacing), 1, self.inside.shape
        ).astype(int)
        return tuple(slice(n // 2, None, n) for n in factors.tolist())

    def downsample_to(self, spacing_mm: float) -> BrainCrop:
        """Return a copy downsampled to about `spacing_mm`."""
        slices = self.get_downsampling_slices(spacing_mm)
        factors = np.array([s.step for s in slices])
        return replace(
            self,
            images={contrast: a[slices] for contrast, a in self.images.items()},
            inside=np.ascontiguousarray(self.inside[slices]),
            spacing=self.spacing * factors,
            steps=tuple((factors * self.steps).tolist()),
        )

    def to_scan_indices(self, indices: np.ndarray) -> np.ndarray:
        """Convert (3, n) crop `indices` to float32 indices in the scan."""
        steps = np.c_[list(self.steps)].astype(np.float32)
        starts = np.c_[[s.start for s in self.region]].astype(np.float32)
        return indices.astype(np.float32) * steps + (steps // 2 + starts)

    def to_flat_indices(self, indices: np.ndarray, fine_crop: BrainCrop) -> np.ndarray:
        """Convert (3, n) `indices` of `fine_crop` to flat indices of this crop."""
        factors = np.c_[list(self.steps)] // np.c_[list(fine_crop.steps)]
        return np.ravel_multi_index(indices // factors, self.inside.shape, mode="clip")

    def read_map(self, source: Source) -> np.ndarray:
        """Read `source`, a map on the scan's grid, on the grid of the crop."""
        return _read_downsampled(self.region, self.steps, source)

    def scatter_voxels(self, values: np.ndarray) -> np.ndarray:
        """Return a map with `values` at the voxels inside, and 0 elsewhere."""
        out = np.zeros(self.inside.shape, values.dtype)
        out[self.inside] = values
        return out

    def erode_inside(self, radius_mm: float) -> np.ndarray:
        """Return `inside` eroded by `radius_mm`, unless nothing would remain."""
        deep = erode_mask(self.inside, self.morphology.make_ball(radius_mm))
        return deep if deep.any() else self.inside

    def dilate_inside(self, mask: np.ndarray, radius_mm: float) -> np.ndarray:
        """Return `mask` dilated by `radius_mm`, within `inside`."""
        return dilate_mask(mask, self.morphology.make_ball(radius_mm)) & self.inside

    def smooth_inside(self, values: np.ndarray, sigma: float) -> np.ndarray:
        """Return the Gaussian mean of `values` over `inside`; `sigma` is in mm."""
        normalizers = vars(self).setdefault("shares", {})
        if sigma not in normalizers:
            normalizers[sigma] = smooth_gaussian(
                self.inside, sigma, self.spacing
            ) + np.float32(1e-6)
        return (
            smooth_gaussian(values * self.inside, sigma, self.spacing)
            / normalizers[sigma]
        )

    def to_scan_map(self, values: np.ndarray, shape: Shape) -> Raster:
        """Return the map `values` as a lazy, zero-padded map of the scan's `shape`."""
        inner: Source = values
        if values.shape != get_region_shape(self.region):
            inner = upsample_nearest(values, self.steps, get_region_shape(self.region))
        read_padded = partial(_read_padded, inner, self.region)
        return Raster(read_padded, shape, values.dtype, (1, 1, 1))


def smooth_gaussian(
    values: np.ndarray, sigma: float, spacing: np.ndarray
) -> np.ndarray:
    """Return `values` as float32, blurred by a Gaussian of `sigma` mm."""
    from scipy import ndimage

    values = values.astype(np.float32, copy=False)
    return ndimage.gaussian_filter(
        values, sigma / spacing, mode="nearest", truncate=2.2
    )


def _read_downsampled(region: Region, steps: Shape, source: Source) -> np.ndarray:
    return downsample_nearest(slice_source(source, region), steps, PROGRESS_LABEL)


def _read_padded(inner: Source, crop_region: Region, region: Region) -> np.ndarray:
    out = np.zeros(get_region_shape(region), inner.dtype)
    intersection = intersect_regions(region, crop_region)
    if min(get_region_shape(intersection)) > 0:
        out[to_relative(intersection, region)] = inner[
            to_relative(intersection, crop_region)
        ]
    return out
