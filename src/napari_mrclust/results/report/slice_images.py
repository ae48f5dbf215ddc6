"""Select slices of a result and render them as images to embed in a page."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ...brain.class_scheme import get_class_scheme
from ...core.display import get_contrast_limits, parse_rgb
from ...core.grid import PLANES, Grid
from ...core.image_names import get_contrast
from ...core.progress import check_cancelled
from ...core.raster import Source, read_region
from ...core.regions import Region, get_full_region, get_region_shape
from ...metrics.slice_sums import get_axis_rows

if TYPE_CHECKING:
    from ..result import Result

_LABEL_OPACITY = 0.45
_OUTLINE_COLOR = "#ff4d4d"
_DEFAULT_MAX_PIXELS = 360
"""Default maximum width and height of a slice image, in pixels."""
_AXIAL_SLICE_COUNT = 4
"""Number of axial slices in a mosaic row, beside one coronal and one sagittal."""
_MIN_DEPTH_FRACTION = 0.25
"""Minimum depth of a stack, relative to its longest side, for the mosaic to include
coronal and sagittal slices.
"""
_MIN_MARGIN_MM = 12.0
"""Minimum margin shown around a region as anatomical context, in mm."""


@dataclass(frozen=True)
class SliceSpec:
    """The slice `index` along `axis` of the region `box`, oriented radiologically."""

    grid: Grid
    box: Region
    axis: int
    index: int
    max_pixels: int = _DEFAULT_MAX_PIXELS

    @property
    def title(self) -> str:
        return format_slice_title(self.grid, self.axis, self.index)

    @property
    def aspect(self) -> float:
        """Width over height in mm, clipped so that one row of voxels stays visible."""
        height, width = np.delete(_get_extent_mm(self.grid, self.box), self.axis)
        return float(np.clip(width / height, 1 / 8, 8))

    @property
    def sides(self) -> str:
        """The letters of the left, right, top and bottom edges; "" if unknown."""
        return ("RLAP", "RLSI", "APSI")[self.axis] * self.grid.is_anatomical

    def read_plane(self, source: Source) -> np.ndarray:
        """Read this slice of `source`, top row first, subsampled to `max_pixels`."""
        check_cancelled()
        region = list(self.box)
        region[self.axis] = slice(self.index, self.index + 1)
        plane = read_region(source, tuple(region)).squeeze(self.axis)
        direction = -1 if self.grid.is_anatomical else 1
        row_step, column_step = (
            direction * -(-n // self.max_pixels) for n in plane.shape
        )
        return plane[::row_step, ::column_step].copy()

    def get_relative_bounds(self, inner: Region) -> list[float]:
        """Return the left, top, width and height of `inner`, as image fractions."""
        starts, sizes = [], []
        for axis in (a for a in (2, 1, 0) if a != self.axis):
            outer_span, inner_span = self.box[axis], inner[axis]
            flipped = self.grid.is_anatomical
            start = (
                outer_span.stop - inner_span.stop
                if flipped
                else inner_span.start - outer_span.start
            )
            starts.append(start / (outer_span.stop - outer_span.start))
            sizes.append(
                (inner_span.stop - inner_span.start)
                / (outer_span.stop - outer_span.start)
            )
        return [*starts, *sizes]


@dataclass(frozen=True)
class SliceSelector:
    """Selects the slices and the field of view that display a mask.

    Attributes
    ----------
    mask_profiles
        For each axis, the mask's voxel count in each slice.
    focus_profiles
        The same for the region that the three planes should intersect, such as a
        lesion.
    """

    grid: Grid
    mask_profiles: Sequence[np.ndarray]
    focus_profiles: Sequence[np.ndarray]

    @property
    def box(self) -> Region:
        """A cube in mm around the mask, clipped to the grid."""
        if not self.mask_profiles[0].any() or (
            1 in self.grid.shape and not self.grid.in_scanner_space
        ):
            return get_full_region(self.grid.shape)
        ends = np.array(
            [np.flatnonzero(v)[[0, -1]] + (0, 1) for v in self.mask_profiles]
        )
        longest = (np.diff(ends).ravel() * self.grid.spacing).max()
        side = longest + 2 * max(_MIN_MARGIN_MM, longest / 12)
        sizes = np.minimum(np.ceil(side / np.array(self.grid.spacing)), self.grid.shape)
        starts = np.clip((ends.sum(axis=1) - sizes) // 2, 0, self.grid.shape - sizes)
        return tuple(
            slice(int(a), int(a + n)) for a, n in zip(starts, sizes, strict=True)
        )

    @property
    def is_zoomed(self) -> bool:
        """Whether `box` is small enough to need an overview of the whole slice."""
        grid_mm = _get_extent_mm(self.grid, get_full_region(self.grid.shape)).max()
        return bool(_get_extent_mm(self.grid, self.box).max() < 0.7 * grid_mm)

    def select_planes(self, pixels: int = _DEFAULT_MAX_PIXELS) -> list[SliceSpec]:
        """Return the slice with the most focus voxels in each of the three planes."""
        if 1 in self.grid.shape:
            return [self._make_spec(get_slice_axis(self.grid), 0, pixels)]
        return [
            self._make_spec(a, _find_peak_slice(self.focus_profiles[a]), pixels)
            for a in range(3)
        ]

    def select_overview(self, pixels: int = _DEFAULT_MAX_PIXELS) -> SliceSpec:
        """Return the first slice of `select_planes`, extended to the whole grid."""
        first = self.select_planes()[0]
        return SliceSpec(
            self.grid, get_full_region(self.grid.shape), first.axis, first.index, pixels
        )

    def select_series(self) -> list[SliceSpec]:
        """Return slices at evenly spaced quantiles of the mask's voxels."""

        def select_quantiles(axis: int, quantiles: np.ndarray) -> list[SliceSpec]:
            total = np.cumsum(self.mask_profiles[axis])
            indices = np.unique(np.searchsorted(total, quantiles * total[-1]))
            return [
                self._make_spec(axis, int(index), _DEFAULT_MAX_PIXELS)
                for index in indices
            ]

        size = _get_extent_mm(self.grid, self.box)
        if 1 in self.grid.shape:
            return self.select_planes(2 * _DEFAULT_MAX_PIXELS)
        if size[0] < _MIN_DEPTH_FRACTION * size.max() or self.grid.shape[0] < 8:
            return select_quantiles(0, np.linspace(0.05, 0.95, _AXIAL_SLICE_COUNT + 2))
        # Off-center, because the midsagittal slice shows mostly the fissure.
        return [
            *select_quantiles(0, np.linspace(0.15, 0.9, _AXIAL_SLICE_COUNT)),
            *select_quantiles(1, np.array([0.5])),
            *select_quantiles(2, np.array([0.4])),
        ]

    def _make_spec(self, axis: int, index: int, pixels: int) -> SliceSpec:
        return SliceSpec(self.grid, self.box, axis, index, pixels)


def get_slice_axis(grid: Grid) -> int:
    """Return the singleton axis of `grid` if it has one, and otherwise 0."""
    return grid.shape.index(1) if 1 in grid.shape else 0


def format_slice_title(grid: Grid, axis: int, index: int) -> str:
    """Return a title such as "Axial 80", or "z = 80" without anatomical axes."""
    if grid.is_anatomical:
        return f"{PLANES[axis].capitalize()} {index}"
    return f"{'zyx'[axis]} = {index}"


def _find_peak_slice(voxel_counts: np.ndarray) -> int:
    """Return the index of the largest count; for ties, the central one."""
    peak_indices = np.flatnonzero(voxel_counts == voxel_counts.max())
    return int(peak_indices[len(peak_indices) // 2])


def _get_extent_mm(grid: Grid, box: Region) -> np.ndarray:
    return np.multiply(get_region_shape(box), grid.spacing)


@dataclass(frozen=True)
class SliceImage:
    """A rendered slice, for the ``picture`` macro of ``parts.html.jinja``.

    Attributes
    ----------
    image, outline
        Data URLs of the slice and of the mask contour to overlay; the latter may be "".
    frame
        A rectangle to draw on the image; see `SliceSpec.get_relative_bounds`.
    """

    name: str
    cut: SliceSpec
    image: str
    outline: str = ""
    frame: Sequence[float] = ()


class SliceRenderer:
    """Renders slices of one result, reading only those slices."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._class_index_cache: dict[tuple[int, int, int, str], np.ndarray] = {}

    @cached_property
    def selector(self) -> SliceSelector:
        """Selects slices around the mask, through the lesions if there are any."""
        result, counts = self.result, self.result.get_tally().counts
        focus = self._lesion_counts if self._lesion_counts.any() else counts
        voxels = [
            [
                get_axis_rows(table.sum(axis=1), result.volume.shape, axis)
                for axis in range(3)
            ]
            for table in (counts, focus)
        ]
        return SliceSelector(result.volume.grid, *voxels)

    @cached_property
    def background_channel(self) -> str:
        """The channel under the labels: FLAIR for lesions, else T1, T2 or the first."""
        order = {
            "t1": 0,
            "t1ce": 1,
            "t2": 2,
            "flair": -1 if self._lesion_counts.any() else 3,
        }
        names = self.result.volume.names
        return min(names, key=lambda name: order.get(get_contrast(name) or "", 4))

    def render_planes(self, pixels: int = _DEFAULT_MAX_PIXELS) -> list[SliceImage]:
        """Render the labels in three planes, preceded by an overview if zoomed."""
        selector = self.selector
        if not selector.is_zoomed:
            return self.render_labels(selector.select_planes(pixels))
        (first,) = self.render_labels([selector.select_overview(pixels)])
        first = replace(
            first, name="Overview", frame=first.cut.get_relative_bounds(selector.box)
        )
        return [first, *self.render_labels(selector.select_planes(pixels))]

    def render_labels(self, specs: Sequence[SliceSpec]) -> list[SliceImage]:
        """Render the classes in their colors over `background_channel`."""
        result = self.result
        colors = np.array(
            [(0, 0, 0), *(parse_rgb(c.color) for c in result.model.classes)]
        )
        return self._render_overlays(
            "Labels", specs, [self._read_class_indices(c) for c in specs], colors
        )

    def render_label_map(
        self,
        name: str,
        specs: Sequence[SliceSpec],
        source: Source,
        colors: Mapping[int, str],
    ) -> list[SliceImage]:
        """Render the label map `source` over `background_channel`, in `colors`."""
        table = np.zeros((max(colors) + 1, 3))
        table[list(colors)] = [parse_rgb(color) for color in colors.values()]
        return self._render_overlays(
            name, specs, [spec.read_plane(source) for spec in specs], table
        )

    def render_channel(self, name: str, specs: Sequence[SliceSpec]) -> list[SliceImage]:
        """Render the channel `name`; quantized if the source images are missing."""
        title = name + ", quantized" * (not self.result.has_sources)
        return self._encode_with_outlines(
            title, specs, self._read_windowed_planes(name, specs)
        )

    def render_rgb(self, specs: Sequence[SliceSpec]) -> list[SliceImage]:
        """Render the three channels as red, green and blue."""
        bands = [
            self._read_channel_planes(name, specs) for name in self.result.volume.names
        ]
        images = [np.stack(planes, axis=-1) for planes in zip(*bands, strict=True)]
        images = [
            v if v.dtype == np.uint8 else _to_uint8(v / (np.nanmax(v) or 1))
            for v in images
        ]
        title = "Picture" + ", quantized" * (not self.result.has_sources)
        return self._encode_with_outlines(title, specs, images)

    def render_typicality(self, specs: Sequence[SliceSpec]) -> list[SliceImage]:
        """Render typicality from 0 to 1 in viridis, and black outside the mask."""
        degrees = self.result.raster("typicality")
        images = [
            _apply_viridis(c.read_plane(degrees))
            * (self._read_class_indices(c) > 0)[..., None]
            for c in specs
        ]
        return [
            SliceImage("Typicality", spec, _encode_png(image))
            for spec, image in zip(specs, images, strict=True)
        ]

    def _read_class_indices(self, spec: SliceSpec) -> np.ndarray:
        """Return each pixel's class index, counted from 1; 0 outside the mask."""
        key = spec.axis, spec.index, spec.max_pixels, str(spec.box)
        if key not in self._class_index_cache:
            labels = spec.read_plane(self.result.raster("labels"))
            self._class_index_cache[key] = self.result.segmentation.get_class_index(
                labels
            )
        return self._class_index_cache[key]

    @cached_property
    def _lesion_counts(self) -> np.ndarray:
        """The (slice, class) voxel counts of the lesion classes."""
        result = self.result
        lesion_labels = get_class_scheme(result.model).lesion_labels
        abnormal = np.isin(result.model.labels, lesion_labels)
        return result.get_tally().counts[:, abnormal]

    def _render_overlays(
        self,
        name: str,
        specs: Sequence[SliceSpec],
        planes: Sequence[np.ndarray],
        colors: np.ndarray,
    ) -> list[SliceImage]:
        images = [colors[plane] for plane in planes]
        if self.result.has_sources and not self.result.volume.color:
            for i, grey in enumerate(
                self._read_windowed_planes(self.background_channel, specs)
            ):
                opacity = _LABEL_OPACITY * (planes[i] > 0)[..., None]
                images[i] = grey[..., None] * (1 - opacity) + images[i] * opacity
        return self._encode_with_outlines(
            name, specs, [image.astype(np.uint8) for image in images]
        )

    def _read_channel_planes(
        self, name: str, specs: Sequence[SliceSpec]
    ) -> list[np.ndarray]:
        result = self.result
        if result.has_sources:
            return [spec.read_plane(result.volume[name]) for spec in specs]
        levels = np.append(0, result.centers[:, result.volume.names.index(name)])
        return [levels[self._read_class_indices(spec)] for spec in specs]

    def _read_windowed_planes(
        self, name: str, specs: Sequence[SliceSpec]
    ) -> list[np.ndarray]:
        planes = self._read_channel_planes(name, specs)
        low, top = get_contrast_limits(
            np.concatenate([plane.ravel() for plane in planes])
        )
        return [
            _to_uint8((plane.astype(float) - low) / (top - low)) for plane in planes
        ]

    def _encode_with_outlines(
        self, name: str, specs: Sequence[SliceSpec], images: Sequence[np.ndarray]
    ) -> list[SliceImage]:
        return [
            SliceImage(
                name,
                spec,
                _encode_png(image),
                _encode_outline(self._read_class_indices(spec) > 0),
            )
            for spec, image in zip(specs, images, strict=True)
        ]


def render_typicality_colorbar() -> str:
    """Return the color bar of `SliceRenderer.render_typicality`, as a data URL."""
    return _encode_png(_apply_viridis(np.linspace(0, 1, 128)[None]))


def make_data_url(mime_subtype: str, content: bytes) -> str:
    """Return `content` as a base64 data URL of type ``image/<mime_subtype>``."""
    return f"data:image/{mime_subtype};base64,{base64.b64encode(content).decode()}"


def _encode_outline(mask: np.ndarray) -> str:
    """Return the boundary of the 2D `mask` as an SVG data URL; "" if it has none."""
    horizontal_edges = np.diff(np.pad(mask, ((1, 1), (0, 0)), "edge"), axis=0)
    vertical_edges = np.diff(np.pad(mask, ((0, 0), (1, 1)), "edge"), axis=1)
    path_commands = []
    for edges, line in (
        (horizontal_edges, "M{1} {0}h{2}"),
        (vertical_edges.T, "M{0} {1}v{2}"),
    ):
        rows, endpoints = np.nonzero(np.diff(np.pad(edges, ((0, 0), (1, 1))), axis=1))
        runs = zip(
            rows[::2], endpoints[::2], endpoints[1::2] - endpoints[::2], strict=True
        )
        path_commands += [line.format(*run) for run in runs]
    if not path_commands:
        return ""
    height, width = mask.shape
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'preserveAspectRatio="none"><path d="{"".join(path_commands)}" '
        f'stroke="{_OUTLINE_COLOR}" stroke-linecap="round" '
        'vector-effect="non-scaling-stroke"/></svg>'
    )
    return make_data_url("svg+xml", svg.encode())


def _apply_viridis(fractions: np.ndarray) -> np.ndarray:
    from matplotlib import colormaps

    return colormaps["viridis"](_to_uint8(fractions), bytes=True)[..., :3]


def _to_uint8(fractions: np.ndarray) -> np.ndarray:
    return np.rint(np.nan_to_num(fractions).clip(0, 1) * 255).astype(np.uint8)


def _encode_png(pixels: np.ndarray) -> str:
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "png")
    return make_data_url("png", out.getvalue())
