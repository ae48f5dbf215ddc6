"""Select the voxels to label: by a given mask, or by detecting the background."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np

from ...core.aliases import ImageLike
from ...core.errors import InputError
from ...core.regions import Shape
from ...core.volume import Volume, quote_names
from ...engine.tiles import downsample_nearest, upsample_nearest
from ...io.label_maps import Labels, has_segment_names
from ...io.loading import Origin
from ...io.maps import load_mask
from ...spatial.morphology import (
    apply_majority_filter,
    dilate_mask,
    erode_mask,
    fill_holes_2d,
    make_box_footprint,
    select_major_components,
)
from ..masks import FULL_MASK, Background, Mask
from ..pipeline import MASK, MASK_NAMES, PipelineState, Stage
from ..sample import Sample
from .normalization import estimate_scaling

MaskKind = Literal["auto", "none", "head", "brain", "given"]
_NO_BACKGROUND_MASK = Mask("No air was found to leave out.")

_SAMPLE_SIZE = 30_000
"""Maximum number of voxels from which the background is estimated."""
_PERIPHERY_FRACTION = 0.1
"""Fraction of voxels, farthest from the centre, that represent the background."""
_DARK_THRESHOLD = 0.2
"""Air is darker than this fraction of the brightest tissue."""
_MIN_PADDING_VOXELS = 8
"""Minimum voxel count of non-zero padding; a tiny image has few edge voxels."""
_HISTOGRAM_BINS = 40
_MAX_COARSE_VOXELS = 96**3


class Masking(Stage, kind="masking"):
    """Sets the scan's mask: an automatic one, or the user's."""

    order = MASK

    name: MaskKind
    labels: Labels | None = None
    """The labels of the user's label map that are inside; None for all."""

    def run(self, state: PipelineState) -> None:
        mask, notes = self.compute_mask(state)
        state.update_scan(mask.description, *notes, mask=mask)
        if not len(state.mask_sample):
            cause = self._explain_empty_mask(state)
            raise InputError(f"{cause}: there are 0 distinct values to cluster.")

    def compute_mask(self, state: PipelineState) -> tuple[Mask, tuple[str, ...]]:
        """Return the mask, and notes in addition to its description."""
        volume = state.scan.volume
        if self.name == "given":
            return _load_user_mask(state.inputs["mask"], volume, self.labels)
        if self.name == "none":
            return FULL_MASK, ()
        compute = compute_auto_mask if self.name == "auto" else compute_head_mask
        return compute(volume, state.volume_sample), ()

    def _explain_empty_mask(self, state: PipelineState) -> str:
        names = state.scan.volume.names
        for name, values in zip(names, state.volume_sample.channels, strict=True):
            if not np.isfinite(values).any():
                return f"Channel '{name}' has no finite voxels"
        if self.labels:
            selection = _describe_labels(self.labels)
            return f"The mask has no voxel of {selection} in the volume"
        if self.name == "given":
            return "The mask is empty"
        return "No voxel is finite in every channel"


def _load_user_mask(
    mask: ImageLike, volume: Volume, labels: Labels | None
) -> tuple[Mask, tuple[str, ...]]:
    if isinstance(mask, str | PathLike) and not Path(mask).expanduser().exists():
        raise InputError(
            f"The mask '{mask}' is neither a file nor one of {quote_names(MASK_NAMES)}."
        )
    region, notes = load_mask(mask, volume, "mask", labels)
    name = Path(Origin.from_source(mask).name).name
    mask_name = f"'{name}'" if name else "that was given"
    selection = f"{_describe_labels(labels)} of " if labels else ""
    description = f"Only voxels inside {selection}the mask {mask_name} are clustered."
    return Mask(description, region, is_user_defined=True), notes


def _describe_labels(labels: Labels) -> str:
    kind = "segment" if has_segment_names(labels) else "label"
    return f"the {kind}{'s' * (len(labels) > 1)} {', '.join(map(repr, labels))}"


def compute_auto_mask(volume: Volume, volume_sample: Sample) -> Mask:
    """Return a mask that excludes padding and background noise, if there is any."""
    background, is_separable = (
        (None, True) if volume.color else estimate_background(volume_sample)
    )
    if background is None:
        return _NO_BACKGROUND_MASK
    if not is_separable:
        return _compute_filled_mask(volume, background)
    if background.scaling is None:
        background = ignore_moved_padding(background, volume)
        return Mask(
            "The constant background around the scan is left out.",
            background=background,
        )
    return Mask(
        f"Air is left out: voxels darker than {background.noise_threshold:.0%} of the "
        "brightest tissue.",
        background=background,
    )


def ignore_moved_padding(background: Background, volume: Volume) -> Background:
    """Ignore the padding of moved channels, into which resampling blurs tissue."""
    motions = (volume.motions.get(name) for name in volume.names)
    moved = [motion is not None and motion.moved for motion in motions]
    if background.fill is None or all(moved):
        return background
    pairs = zip(background.fill, moved, strict=True)
    return replace(
        background, fill=tuple(None if is_moved else v for v, is_moved in pairs)
    )


def compute_head_mask(volume: Volume, volume_sample: Sample) -> Mask:
    """Return a mask of the foreground with its holes filled."""
    background, _ = estimate_background(volume_sample)
    return (
        _NO_BACKGROUND_MASK
        if background is None
        else _compute_filled_mask(volume, background)
    )


def estimate_background(volume_sample: Sample) -> tuple[Background | None, bool]:
    """Return the background, and whether values alone separate it from tissue."""
    volume_sample = volume_sample.select_finite()
    volume_sample = volume_sample.take_every(len(volume_sample) // _SAMPLE_SIZE + 1)
    values, indices = (
        volume_sample.get_inside_values(),
        volume_sample.get_voxel_indices().astype(np.float32),
    )
    if not len(volume_sample):
        return None, True
    background = _detect_padding(
        values, _is_peripheral(indices - np.reshape(volume_sample.shape, (3, 1)) / 2)
    )
    if background is not None:
        is_foreground = background.is_foreground(values)
        values, indices = (a.compress(is_foreground, axis=1) for a in (values, indices))
    if values.shape[1] < 200 or not np.ptp(values, axis=1).any():
        return background, True
    scaling = estimate_scaling(values)
    brightness = scaling.compute_brightness(values)
    dark = brightness < _DARK_THRESHOLD
    if not 0.05 < dark.mean() < 0.9999 or not np.ptp(brightness[~dark]):
        return background, True
    offsets = indices - indices[:, ~dark].mean(axis=1, keepdims=True)
    outside = brightness[_is_peripheral(offsets)]
    noise_median = float(np.median(outside))
    noise = 1.48 * float(np.median(np.abs(outside - noise_median)))
    if (outside < _DARK_THRESHOLD).mean() < 0.75:
        return background, True
    # The threshold must exceed the noise, yet preserve the darkest central fluid.
    squared_radii = _compute_squared_radii(offsets, offsets[:, ~dark])
    central_brightness = brightness[
        squared_radii <= np.quantile(squared_radii[~dark], 0.15)
    ]
    lowest, highest = (
        noise_median + 3 * noise,
        min(0.8 * float(np.quantile(central_brightness, 0.02)), 0.45),
    )
    is_separable = lowest < highest
    threshold = (
        _find_histogram_minimum(brightness, lowest, highest) if is_separable else lowest
    )
    return replace(
        background or Background(), scaling=scaling, noise_threshold=threshold
    ), is_separable


def _compute_squared_radii(offsets: np.ndarray, body_offsets: np.ndarray) -> np.ndarray:
    """Return squared norms of `offsets`, in units of the body's size by axis."""
    return (
        (offsets / np.maximum(body_offsets.std(axis=1, keepdims=True), 1)) ** 2
    ).sum(axis=0)


def _is_peripheral(offsets: np.ndarray) -> np.ndarray:
    radii = _compute_squared_radii(offsets, offsets)
    return radii >= np.quantile(radii, 1 - _PERIPHERY_FRACTION)


def _detect_padding(values: np.ndarray, is_peripheral: np.ndarray) -> Background | None:
    """Detect a dark constant that fills much of the periphery, as after stripping."""
    peripheral_values = values[:, is_peripheral]
    for fill in (np.median(peripheral_values, axis=1), peripheral_values.min(axis=1)):
        background = Background(fill=tuple(fill.tolist()))
        if background.is_foreground(peripheral_values).mean() > 0.7:
            continue
        foreground = values.compress(background.is_foreground(values), axis=1)
        padding_count = values.shape[1] - foreground.shape[1]
        if fill.any() and padding_count < _MIN_PADDING_VOXELS:
            continue
        if foreground.shape[1] < 2:  # the tissue is too small for the survey to meet it
            return None if fill.any() else background
        is_varying = np.ptp(foreground, axis=1).any()
        if is_varying and ((fill == 0) | (fill <= np.median(foreground, axis=1))).all():
            return background
    return None


def _find_histogram_minimum(
    brightness: np.ndarray, lowest: float, highest: float
) -> float:
    """Return the least frequent `brightness` between `lowest` and `highest`."""
    counts, edges = np.histogram(brightness, _HISTOGRAM_BINS, (lowest, highest))
    window = np.hanning(11)
    smoothed_counts = np.convolve(
        np.pad(counts, len(window) // 2, "edge"), window, "valid"
    )
    minimum_bins = np.flatnonzero(smoothed_counts <= smoothed_counts.min() * 1.15)
    return float(edges[minimum_bins[-1] + 1])


def get_downsampling_steps(
    volume: Volume, max_voxels: int = _MAX_COARSE_VOXELS
) -> Shape:
    """Return steps that give nearly cubic voxels, at most about `max_voxels`."""
    shape, spacing = np.array(volume.shape), np.array(volume.spacing)
    size = spacing.min()
    while (
        np.ceil(shape / (steps := np.maximum(np.round(size / spacing), 1))).prod()
        > max_voxels
    ):
        size *= 1.1
    return tuple(steps.astype(int).tolist())


def _compute_filled_mask(volume: Volume, background: Background) -> Mask:
    """Fill holes on a coarse grid; at the surface, each voxel's value decides."""
    steps = get_downsampling_steps(volume)
    channels = [
        downsample_nearest(c, steps, "Finding the head")
        for c in volume.channels.values()
    ]
    tissue = Mask("", background=background).contains_finite(channels, [])
    footprint_shape = [3 if n >= 8 else 1 for n in tissue.shape]
    head = apply_majority_filter(tissue, footprint_shape, 0.35)
    # Slice by slice, because the neck leaves the head open at one end.
    for axis in (0, 1, 2):
        if footprint_shape[axis - 1] == footprint_shape[axis - 2] == 3:
            head = fill_holes_2d(head, axis)
    head = select_major_components(head, head)
    return Mask(
        "The air around the head is left out; holes within it are filled.",
        region=upsample_nearest(
            dilate_mask(head, make_box_footprint(footprint_shape)), steps, volume.shape
        ),
        background=background,
        core=upsample_nearest(
            erode_mask(head, make_box_footprint(footprint_shape)), steps, volume.shape
        ),
    )
