"""Register channels rigidly to the first, and exclude what a channel does not cover."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import islice, product
from math import prod
from typing import Literal

import numpy as np

from ...core.errors import InputError
from ...core.grid import Grid
from ...core.memory import MAX_IN_MEMORY_INPUT_BYTES
from ...core.progress import report_progress
from ...core.provenance import Motion
from ...core.raster import Source, map_voxels
from ...core.volume import Volume, quote_names
from ...engine.tiles import compute_array, upsample_nearest
from ...spatial.morphology import (
    dilate_mask,
    erode_mask,
    fill_cavities,
    make_box_footprint,
)
from ...spatial.pyramid import PyramidLevel
from ...spatial.registration import transform_points
from ...spatial.resample import get_native_source
from ...spatial.rigid import (
    MIN_OVERLAP_POINTS,
    EdgePoints,
    GradientMetric,
    Similarity,
    dot_columns,
    fit_rigid,
    make_rigid_transform,
    measure_similarity,
)
from ..motions import apply_motions, describe_unconfirmed_motions
from ..pipeline import ALIGN, Pipeline, PipelineState, Stage

_PROGRESS_LABEL = "Aligning"
_IDENTITY = np.eye(4)
_COARSE_POINTS, _MEDIUM_POINTS, _INITIAL_POINTS, _FINAL_POINTS = (
    2000,
    4000,
    6000,
    30_000,
)
"""Edge points for the two coarser levels, and for two fits on the finest."""
_MAX_TARGETS = 3
"""Maximum number of channels that others are registered to."""
_CONCLUSIVE_SIMILARITY = 0.15
"""A similarity above this is conclusive even with `_INITIAL_POINTS` points."""
_MAX_STRIPPED_FRACTION = 0.4
"""A skull-stripped brain fills less than this fraction of its grid."""
_MIN_MOTION_CELLS, _MIN_METRIC_GAIN = 0.2, 0.02
"""Resampling blurs, so a motion must be this fraction of a cell, and raise the gradient
metric by this fraction. In sharp 1 mm scans, that is about 0.5 mm.
"""
_MIN_SIMILARITY_GAIN = 1.25
"""Factor by which a detected motion must raise the similarity over that by the headers.
A rigid fit to the distortion of an echo-planar image does not raise it."""
_HEADER_STARTS = 3
"""Number of leading `_iter_starts` that begin at the header position."""
_DARK_THRESHOLD = 0.15
"""Air and bone are darker than this fraction of the bright tissue."""
_MIN_MISSING_FRACTION = 0.005
"""Minimum fraction of the tissue that must lie deep in a channel's padding."""
_COVERAGE_SAMPLE_SIZE = 4000
"""Approximate number of tissue points sampled in each channel."""
_PADDING_RIM_CELLS = 3
"""Cells by which the deep padding is dilated to include its rim."""


class Alignment(Stage, kind="alignment"):
    """Registers every channel to the first; the motions are saved.

    Without `move`, it only excludes what a channel does not cover. `slack` is the
    `tolerance` of `align_channels`.
    """

    order = ALIGN

    move: bool = True
    slack: float = 0.0

    def run(self, state: PipelineState) -> None:
        volume = align_channels(state.scan.volume, self.move, self.slack)
        state.update_scan(volume=_load_resampled_channels(volume))


class MotionDetection(Stage, kind="motion detection"):
    """Moves only the channels with a confirmed motion of more than a voxel.

    Without `on_shared_grid`, it reads no voxel if all channels have one grid.
    """

    order = ALIGN

    on_shared_grid: bool = False

    def run(self, state: PipelineState) -> None:
        volume = state.scan.volume
        if self.on_shared_grid or not has_single_grid(volume):
            corrected = correct_confirmed_motion(volume)
            if corrected is not volume:
                state.update_scan(volume=_load_resampled_channels(corrected))


def _load_resampled_channels(volume: Volume) -> Volume:
    """Load moved channels, up to `MAX_IN_MEMORY_INPUT_BYTES`.

    A fit makes several passes, each of which would resample them; the rest stay lazy.
    """
    changed = [name for name in volume.names if name in volume.originals]
    loaded_names = changed[: MAX_IN_MEMORY_INPUT_BYTES // (4 * prod(volume.shape))]
    arrays = {name: compute_array(volume[name], "Resampling") for name in loaded_names}
    return replace(volume, channels={**volume.channels, **arrays})


def get_align_argument(pipeline: Pipeline) -> bool | Literal["auto", "detect"]:
    """Return the `align` argument that reproduces the pipeline's alignment."""
    if detection := pipeline.find_stage(MotionDetection):
        return "detect" if detection.on_shared_grid else "auto"
    stage = pipeline.find_stage(Alignment)
    return stage is not None and stage.move


def align_channels(volume: Volume, move: bool = True, tolerance: float = 0.0) -> Volume:
    """Register the channels of `volume` to its first, with NaN for padding.

    Skull-stripped channels on one grid have been registered before, and are not moved
    for less than `tolerance`, in mm and in degrees.
    """
    first = volume.names[0]
    if set(volume.names) <= set(volume.motions):
        return volume
    if len(volume.names) == 1:
        identity_motions = {first: Motion(onto=first, matrix=_IDENTITY)}
        return replace(volume, motions=identity_motions) if move else volume
    volume = volume.unaligned
    sources = {
        name: get_native_source(a, volume.grid) for name, a in volume.channels.items()
    }
    coarse: dict[str, PyramidLevel] = {}

    @lru_cache(_MAX_TARGETS)  # a diffusion series has hundreds of channels
    def get_level(name: str) -> PyramidLevel:
        level = PyramidLevel.from_source(*sources[name], _PROGRESS_LABEL)
        coarse[name] = level.coarser
        return level

    motions: dict[str, Motion] = {}
    if move:
        motions, mismatched, _ = _estimate_motions(volume.names, get_level)
        if mismatched:
            raise InputError(
                f"{quote_names(mismatched)} and '{first}' "
                "cannot be of one head: no shift, "
                "or turn of up to 30 degrees, makes their anatomy match. Check that "
                "the files are of one person and rightly oriented, or use align=False "
                "(--no-align)."
            )
    levels = {name: coarse.get(name) or get_level(name).coarser for name in sources}
    motions |= {
        name: Motion(onto=first, matrix=_IDENTITY)
        for name, motion in motions.items()
        if motion.moved
        and max(motion.mm, motion.degrees) < tolerance
        and _are_coregistered(levels[first], levels[name])
    }
    transforms = {name: motions[name].matrix if move else _IDENTITY for name in sources}
    padded_with_nan, notes = replace_padding_with_nan(sources, levels, transforms)
    volume = apply_motions(volume, _add_source_grids(motions, volume), padded_with_nan)
    return replace(
        volume,
        notes=(
            *describe_unconfirmed_motions(motions),
            *_describe_motions(motions),
            *notes,
            *volume.notes,
        ),
    )


def has_single_grid(volume: Volume) -> bool:
    """Return whether all channels had the same grid before any resampling."""
    first, *others = (
        get_native_source(a, volume.grid)[1] for a in volume.channels.values()
    )
    return all(grid is first or grid.matches(first) for grid in others)


def correct_confirmed_motion(volume: Volume) -> Volume:
    """Move the channels with a confirmed motion of more than a voxel.

    Other channels keep their voxels, and none is refused. If no channel has moved,
    `volume` itself is returned.
    """
    first = volume.names[0]
    if len(volume.names) == 1 or volume.color or volume.motions:
        return volume
    sources = {
        name: get_native_source(a, volume.grid) for name, a in volume.channels.items()
    }
    grids = {name: grid for name, (_, grid) in sources.items()}

    @lru_cache(_MAX_TARGETS)
    def get_level(name: str) -> PyramidLevel:
        return PyramidLevel.from_source(*sources[name], _PROGRESS_LABEL)

    estimates, _, edges = _estimate_motions(volume.names, get_level, _HEADER_STARTS)
    motions = dict.fromkeys(volume.names, Motion(onto=first, matrix=_IDENTITY))
    inconclusive = []
    for name, estimate in estimates.items():
        if not estimate.confirmed:
            inconclusive.append(name)
        elif estimate.moved and all(
            _measure_displacement_voxels(estimate, edges, grids[n]) > 1
            for n in (first, name)
        ):
            before, after = (
                measure_similarity(edges, get_level(name), m)
                for m in (_IDENTITY, estimate.matrix)
            )
            if after.is_same and after.value > _MIN_SIMILARITY_GAIN * before.value:
                motions[name] = estimate
            elif not before.is_same:
                inconclusive.append(name)
    # Maps of one acquisition, such as ADC and a noisy high-b image, share a grid and
    # must stay paired.
    for name in inconclusive:
        siblings = [
            other
            for other in volume.names
            if other not in inconclusive and grids[other].matches(grids[name])
        ]
        if siblings:
            motions[name] = motions[siblings[0]]
    if not any(motion.moved for motion in motions.values()):
        return volume
    volume = apply_motions(volume, _add_source_grids(motions, volume))
    return replace(volume, notes=(*_describe_motions(motions), *volume.notes))


def _measure_displacement_voxels(
    estimate: Motion, edges: EdgePoints, grid: Grid
) -> float:
    """Return the root mean square displacement of `edges`, in voxels of `grid`."""
    to_voxels = np.linalg.solve(grid.affine, estimate.matrix - _IDENTITY)
    displacements = transform_points(to_voxels, edges.points)
    return float(np.sqrt(dot_columns(displacements, displacements).mean()))


def _add_source_grids(
    motions: Mapping[str, Motion], volume: Volume
) -> dict[str, Motion]:
    grids = {name: get_native_source(volume[name], volume.grid)[1] for name in motions}
    return {
        name: replace(
            motions[name],
            source_shape=grid.shape,  # type: ignore[arg-type]
            source_affine=grid.affine,
        )
        for name, grid in grids.items()
    }


def _are_coregistered(first: PyramidLevel, other: PyramidLevel) -> bool:
    """Return whether both channels are skull-stripped and on one grid."""
    fractions = (float(np.isfinite(level.values).mean()) for level in (first, other))
    return first.grid.matches(other.grid) and max(fractions) < _MAX_STRIPPED_FRACTION


class _RegistrationTarget:
    """The fixed image that other channels are registered to."""

    def __init__(self, level: PyramidLevel) -> None:
        self.level, self.get_edges = level, cache(EdgePoints.from_level)

    def register_channel(
        self, moving: PyramidLevel, max_starts: int | None
    ) -> tuple[np.ndarray, Similarity]:
        """Return the transform to `moving`, and the similarity under it.

        The transform is the identity unless the motion justifies resampling.
        """
        initial_edges = self.get_edges(self.level, _INITIAL_POINTS)
        if len(initial_edges) < MIN_OVERLAP_POINTS:
            return _IDENTITY, Similarity(0.0, False)
        transform = fit_rigid(initial_edges, moving, _IDENTITY, 1)
        if initial_edges.measure_distance(transform, _IDENTITY) < self.level.cell_mm:
            similarity = measure_similarity(initial_edges, moving, transform)
            if similarity.value > _CONCLUSIVE_SIMILARITY:
                if self._justifies_resampling(initial_edges, moving, transform, 0.5):
                    transform = self._refine_transform(moving, transform)
                    return self._accept_or_reset(moving, transform), similarity
                return _IDENTITY, similarity
        final_edges, best = (
            self.get_edges(self.level, _FINAL_POINTS),
            Similarity(0.0, False),
        )
        for start in islice(self._iter_starts(moving, transform), max_starts):
            transform = self._refine_transform(moving, start)
            similarity = measure_similarity(final_edges, moving, transform)
            if similarity.is_same:
                return self._accept_or_reset(moving, transform), similarity
            best = max(best, similarity)
        return _IDENTITY, best

    def _iter_starts(
        self, moving: PyramidLevel, local_fit: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield initial transforms: from the headers, then a wider search."""
        coarse_moving = moving.coarser.coarser.filled
        coarse_edges = self.get_edges(self.level.coarser.coarser.filled, _COARSE_POINTS)
        medium_edges = self.get_edges(self.level.coarser, _MEDIUM_POINTS)

        def fit_coarse_to_medium(start: np.ndarray) -> np.ndarray:
            start = fit_rigid(coarse_edges, coarse_moving, start, 3)
            return fit_rigid(medium_edges, moving.coarser, start, 3)

        yield fit_coarse_to_medium(_IDENTITY)
        yield local_fit
        if len(medium_edges) < MIN_OVERLAP_POINTS:
            return
        # The scalp is nearly spherical, and matches itself under any rotation.
        radii = dot_columns(medium_edges.offsets, medium_edges.offsets)
        inner_edges = self.get_edges(self.level.coarser, _FINAL_POINTS)
        inner_edges = inner_edges.select_points(
            dot_columns(inner_edges.offsets, inner_edges.offsets)
            < np.quantile(radii, 0.3)
        )
        yield fit_rigid(inner_edges, moving.coarser, _IDENTITY, 4)
        moving_edges = EdgePoints.from_level(moving.coarser, _MEDIUM_POINTS)
        if len(moving_edges) < MIN_OVERLAP_POINTS:
            return
        # If the neck coverage differs, the vertices match and the centres do not.
        shift = moving_edges.center - medium_edges.center
        vertex_shift = np.quantile(moving_edges.points[2], 0.99) - np.quantile(
            medium_edges.points[2], 0.99
        )
        rotations = np.radians(15) * np.r_[np.zeros((1, 3)), np.eye(3), -np.eye(3)]
        rotations = (
            rotations[[0, 3, 6]]
            if medium_edges.motion_basis.shape[1] < 6
            else rotations
        )
        fits = [
            fit_coarse_to_medium(
                make_rigid_transform(rotation, translation, medium_edges.center)
            )
            for rotation, translation in product(
                rotations, (0 * shift, shift, np.array([*shift[:2], vertex_shift]))
            )
        ]
        fits.sort(
            key=lambda fit: -measure_similarity(medium_edges, moving.coarser, fit).value
        )
        yield from fits[:2]

    def _refine_transform(self, moving: PyramidLevel, start: np.ndarray) -> np.ndarray:
        return fit_rigid(self.get_edges(self.level, _FINAL_POINTS), moving, start, 4)

    def _accept_or_reset(
        self, moving: PyramidLevel, transform: np.ndarray
    ) -> np.ndarray:
        edges = self.get_edges(self.level, _FINAL_POINTS)
        return (
            transform
            if self._justifies_resampling(edges, moving, transform)
            else _IDENTITY
        )

    def _justifies_resampling(
        self,
        edges: EdgePoints,
        moving: PyramidLevel,
        transform: np.ndarray,
        strictness: float = 1,
    ) -> bool:
        """Return whether `transform` is large enough and improves the metric.

        `strictness` scales both thresholds. A motion of a whole cell always passes.
        """
        cells = edges.measure_distance(transform, _IDENTITY) / self.level.cell_mm
        if not strictness * _MIN_MOTION_CELLS < cells < 1:
            return cells >= 1
        metric = GradientMetric(edges, moving, transform)
        return metric(transform)[0] > metric(_IDENTITY)[0] * (
            1 + strictness * _MIN_METRIC_GAIN
        )


def _estimate_motions(
    names: Sequence[str],
    get_level: Callable[[str], PyramidLevel],
    max_starts: int | None = None,
) -> tuple[dict[str, Motion], list[str], EdgePoints]:
    """Register each channel to the first, or else to a registered one.

    Returns the motions, the channels that show another anatomy, and the edges of the
    first channel.
    """
    first, *pending = names
    transforms, mismatched, targets = {first: _IDENTITY}, set(), [first]
    for target_name in targets:
        if not pending:
            break
        target = _RegistrationTarget(get_level(target_name))
        if target_name == first:
            edges = target.get_edges(target.level, _INITIAL_POINTS)
        for name in list(pending):
            report_progress(_PROGRESS_LABEL, len(transforms) - 1, len(names) - 1)
            transform, similarity = target.register_channel(get_level(name), max_starts)
            if similarity.is_same:
                transforms[name] = transform @ transforms[target_name]
                pending.remove(name)
                targets += [name] * (len(targets) < _MAX_TARGETS)
            elif similarity.is_different:
                mismatched.add(name)
    motions = {}
    for name in names:
        matrix = transforms.get(name, _IDENTITY)
        center = np.append(edges.center if len(edges) else np.zeros(3), 1)
        cosine = np.clip((np.trace(matrix[:3, :3]) - 1) / 2, -1, 1)
        motions[name] = Motion(
            onto=first,
            matrix=matrix,
            mm=np.linalg.norm(matrix @ center - center).item(),
            degrees=np.degrees(np.arccos(cosine)),
            confirmed=name in transforms,
        )
    return motions, [name for name in pending if name in mismatched], edges


def _describe_motions(motions: Mapping[str, Motion]) -> tuple[str, ...]:
    moves = ", ".join(
        f"'{name}' by {m.mm:.1f} mm and {m.degrees:.1f} degrees"
        for name, m in motions.items()
        if m.moved
    )
    return (f"Moved onto '{next(iter(motions))}': {moves}.",) if moves else ()


def replace_padding_with_nan(
    sources: Mapping[str, tuple[Source, Grid]],
    levels: Mapping[str, PyramidLevel],
    transforms: Mapping[str, np.ndarray],
) -> tuple[dict[str, Source], list[str]]:
    """Return channels whose padding hides anatomy, with NaN there, and notes.

    Zeros within the body, or in a thin rim, may be fluid or bone and are preserved.

    Parameters
    ----------
    sources, levels, transforms
        Each channel on its grid, in cells of about 4 mm, and the transform to it.
    """
    tissue_points = {
        name: transform_points(
            np.linalg.inv(transforms[name]), _sample_tissue_points(level)
        )
        for name, level in list(levels.items())[:4]
    }
    padded_with_nan: dict[str, Source] = {}
    notes = []
    for name, (source, grid) in sources.items():
        level, others = levels[name], [n for n in tissue_points if n != name]
        empty = np.isnan(level.values)
        points = transform_points(
            transforms[name], np.hstack([tissue_points[n] for n in others])
        )
        missing_fraction = level.sample_mask(empty, points).sum() / max(
            points.shape[1], 1
        )
        if missing_fraction < _MIN_MISSING_FRACTION or empty.all():
            continue
        deep_padding = erode_mask(~fill_cavities(~empty))
        if level.sample_mask(deep_padding, points).mean() < _MIN_MISSING_FRACTION:
            continue
        cells = transform_points(
            level.grid.affine, np.array(np.nonzero(deep_padding)[::-1])
        )
        is_covered = np.zeros(cells.shape[1], bool)
        for other in others:
            other_points = transform_points(
                transforms[other] @ np.linalg.inv(transforms[name]), cells
            )
            has_value = ~np.isnan(levels[other].values)
            is_covered |= levels[other].sample_mask(has_value, other_points)
        deep_padding[deep_padding] = is_covered
        steps = tuple(
            round(a / b) for a, b in zip(level.grid.spacing, grid.spacing, strict=True)
        )
        padding_region = upsample_nearest(
            dilate_mask(deep_padding, make_box_footprint(2 * _PADDING_RIM_CELLS + 1)),
            steps,
            grid.shape,
        )
        convert = partial(_set_padding_to_nan, np.float32(level.fill))
        padded_with_nan[name] = map_voxels(convert, np.float32, source, padding_region)
        notes.append(
            f"'{name}' is blank over {max(missing_fraction, 0.01):.0%} of what other "
            "channels show; voxels that a channel does not cover are left out."
        )
    return padded_with_nan, notes


def _sample_tissue_points(level: PyramidLevel) -> np.ndarray:
    """Return the (3, n) coordinates in mm of a sample of cells that are not dark."""
    values = level.values.ravel()
    cells = np.flatnonzero(~np.isnan(values))
    cells = cells[:: len(cells) // (2 * _COVERAGE_SAMPLE_SIZE) + 1]
    if len(cells):
        low, top = np.quantile(values[cells], (0.01, 0.98))
        low = min(low, 0)
        cells = cells[values[cells] > low + _DARK_THRESHOLD * (top - low)]
    return transform_points(
        level.grid.affine, np.array(np.unravel_index(cells, level.grid.shape)[::-1])
    )


def _set_padding_to_nan(
    fill: np.float32, values: np.ndarray, padding_region: np.ndarray
) -> np.ndarray:
    values = values.astype(np.float32)
    values[(values == fill) & padding_region] = np.nan
    return values
