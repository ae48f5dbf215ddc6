"""Split a series by contrast, and check that its slices form complete volumes.

dcm2niix does not name outputs by inversion time or b-value, and it converts a
series with missing slices to a plausible image.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np

from ....core.limits import MAX_CHANNELS
from ...axes import LPS_TO_RAS, make_affine
from .headers import Frame

_COMPLEX_COMPONENTS = ("phase", "real", "imaginary")
_POSITION_TOLERANCE_MM = 0.01
"""Maximum distance in mm between two slices at the same position."""
_MAX_GAP_RATIO = 8
"""Maximum ratio of the widest to the narrowest slice gap that is interpolated."""
SPACING_TOLERANCE = 0.1
"""Maximum deviation of a slice from even spacing, as a fraction of the slice gap."""


class UnreadableSeriesError(Exception):
    """A series is not a readable stack of slices."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"'{name}' {reason}")


class IncompleteSeriesError(UnreadableSeriesError):
    """A series has missing or damaged files."""


@dataclass(frozen=True, eq=False)
class Stack:
    """The slices of one contrast.

    Attributes
    ----------
    volumes
        The repeats, each with its slices in order along their normal. Of a mosaic,
        each holds one frame.
    """

    name: str
    volumes: list[list[Frame]]

    @property
    def first_frame(self) -> Frame:
        """The first frame, whose shape and series apply to all."""
        return self.volumes[0][0]

    @property
    def frames(self) -> list[Frame]:
        """Every slice, volume by volume."""
        return [frame for volume in self.volumes for frame in volume]

    @property
    def channel_names(self) -> list[str]:
        """One name for each volume, numbered if nothing else distinguishes them."""
        # The component comes last: "phase 2" would be a time point of a dynamic scan.
        component = get_complex_component(self.frames)
        suffix = f" {component}" if component else ""
        stem = self.name
        if suffix and stem.casefold().endswith((suffix, f"_{component}")):
            stem, suffix = stem[: -len(suffix)], stem[-len(suffix) :]
        names = [stem] * len(self.volumes)
        b_values = [volume[0].b_value for volume in self.volumes]
        if self.first_frame.series.is_mosaic and len(set(b_values)) > 1:
            names = [f"{stem} b {b_value:g}" for b_value in b_values]
        return [
            name + f" {names[: i + 1].count(name)}" * (names.count(name) > 1) + suffix
            for i, name in enumerate(names)
        ]

    @property
    def skip_reason(self) -> str:
        """Why the stack is skipped in favour of regular scans; empty if it is one."""
        if self.first_frame.series.is_localiser:
            return "is a localiser"
        if self.first_frame.series.is_mosaic:
            return ""
        if self.first_frame.position is None:
            return "has no position"
        return "is a single slice" * (len(self.volumes[0]) == 1)

    @cached_property
    def slice_offsets(self) -> np.ndarray:
        """The slice positions along their normal, in mm."""
        return _compute_slice_offsets(self.volumes[0])

    @property
    def is_evenly_spaced(self) -> bool:
        """Whether the slices are equally far apart."""
        positions = np.array([frame.position for frame in self.volumes[0]])
        if len(positions) < 3:
            return True
        deviations = np.abs(
            positions - np.linspace(positions[0], positions[-1], len(positions))
        )
        return bool(
            deviations.max() <= SPACING_TOLERANCE * np.diff(self.slice_offsets).min()
        )

    def compute_affine(
        self, volume_index: int = 0, slice_count: int | None = None
    ) -> np.ndarray:
        """Return the affine of `slice_count` even steps from first to last slice.

        The steps need not be along the normal: a tilted gantry shears the grid.
        """
        frames = self.volumes[volume_index]
        start, end = (np.asarray(frames[i].position) for i in (0, -1))
        step = compute_normal(frames[0]) * frames[0].thickness
        if len(frames) > 1:
            step = (end - start) / ((slice_count or len(frames)) - 1)
        return LPS_TO_RAS @ make_affine(np.vstack([frames[0].axes, step]), start)


def get_complex_component(frames: list[Frame]) -> str:
    """Return "phase", "real" or "imaginary" if all `frames` are that, or else ""."""
    component = frames[0].component
    is_shared = all(frame.component == component for frame in frames)
    is_named = frames[0].series.extended_tags and component in _COMPLEX_COMPONENTS
    return component if is_shared and is_named else ""


def hash_headers(frames: list[Frame]) -> str:
    """Return the `SeriesReference.header_digest` of the frames of one volume."""
    identifiers = [
        (
            frame.patient,
            frame.series.study_uid,
            frame.series.frame_of_reference_uid,
            frame.series.uid,
            frame.uid,
            frame.order,
            None if frame.position is None else frame.position.tolist(),
        )
        for frame in frames
    ]
    return sha256(json.dumps(identifiers).encode()).hexdigest()[:32]


def group_frames(
    frames: Iterable[Frame], key: Callable[[Frame], Hashable]
) -> list[list[Frame]]:
    """Group `frames` by `key`, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def compute_normal(frame: Frame) -> np.ndarray:
    """Return the unit normal of `frame`, in LPS."""
    return make_affine(frame.axes, np.zeros(3))[:3, 2]


def split_into_stacks(name: str, frames: list[Frame]) -> list[Stack]:
    """Split a series into one stack per contrast, named by the tags that differ."""
    usable = [frame for frame in frames if not frame.series.unusable_reason]
    if not usable:
        raise UnreadableSeriesError(name, frames[0].series.unusable_reason)
    for frame in usable:
        if frame.pixels.is_truncated:
            raise IncompleteSeriesError(
                name, f"has the file '{_get_file_name(frame)}', which is cut short"
            )
    frames = sorted(_select_main_plane(name, usable), key=lambda frame: frame.order)
    if frames[0].position is None and not frames[0].series.is_mosaic:
        return [Stack(name, [frames])]
    frames_by_position = _group_by_position(frames)
    # A tag that varies only between positions does not mark another contrast.
    varying = [
        i
        for i in range(len(frames[0].contrast))
        if any(
            len({frame.contrast[i] for frame in position_frames}) > 1
            for position_frames in frames_by_position
        )
    ]

    def get_contrast(frame: Frame) -> tuple[Any, ...]:
        return tuple(frame.contrast[i] for i in varying)

    return [
        _make_stack(
            " ".join([name, *(label for _, label in get_contrast(group[0]))]), group
        )
        for group in sorted(
            group_frames(frames, get_contrast), key=lambda g: get_contrast(g[0])
        )
    ]


def _select_main_plane(name: str, frames: list[Frame]) -> list[Frame]:
    """Return `frames` without the reference views that some scanners add."""
    if all(frame.series.is_mosaic for frame in frames):
        return frames  # with motion correction, each has its own plane
    for reference in (frames[len(frames) // 2], frames[0], frames[-1]):
        coplanar = [
            frame
            for frame in frames
            if frame.pixels.shape == reference.pixels.shape
            and (frame.position is None) == (reference.position is None)
            and np.abs(frame.axes - reference.axes).max()
            < 1e-3 * np.abs(reference.axes).max()
        ]
        if len(coplanar) >= 0.75 * len(frames):
            return coplanar
    raise UnreadableSeriesError(name, "has slices in several planes, like a localiser")


def _make_stack(name: str, frames: list[Frame]) -> Stack:
    frames_by_position = _group_by_position(frames)
    largest, smallest = (
        max(frames_by_position, key=len),
        min(frames_by_position, key=len),
    )
    if len(largest) > MAX_CHANNELS:
        raise UnreadableSeriesError(
            name, f"has {len(largest)} volumes, more than {MAX_CHANNELS}"
        )
    if len(largest) > len(smallest):
        raise IncompleteSeriesError(
            name,
            f"has {len(largest)} slices at the position of "
            f"'{_get_file_name(largest[-1])}' but "
            f"{len(smallest)} at that of '{_get_file_name(smallest[0])}'",
        )
    stack = Stack(
        name, [list(v) for v in zip(*_order_repeats(frames_by_position), strict=True)]
    )
    if not stack.is_evenly_spaced:
        _check_gaps(stack)
    return stack


def _group_by_position(frames: list[Frame]) -> list[list[Frame]]:
    """Group `frames` by position, in order along their normal."""
    if frames[0].series.is_mosaic:
        return [frames]
    offsets = _compute_slice_offsets(frames)
    order = np.argsort(offsets)
    cuts = np.flatnonzero(np.diff(offsets[order]) > _POSITION_TOLERANCE_MM) + 1
    return [[frames[i] for i in sorted(indices)] for indices in np.split(order, cuts)]


def _compute_slice_offsets(frames: list[Frame]) -> np.ndarray:
    return np.asarray(
        np.array([f.position for f in frames]) @ compute_normal(frames[0])
    )


def _order_repeats(groups: list[list[Frame]]) -> list[list[Frame]]:
    """Sort the frames of each position so that the nth of all form one volume."""
    # Acquisition numbers identify volumes only if all positions have the same ones.
    acquisition_counts = [
        Counter(frame.order[1] for frame in group) for group in groups
    ]
    if any(counts != acquisition_counts[0] for counts in acquisition_counts):
        groups = [sorted(p, key=lambda f: (f.order[0], f.order[2:])) for p in groups]
    ranks = {tuple(sorted(range(len(p)), key=lambda i: p[i].indices)) for p in groups}
    if len(ranks) > 1:  # an enhanced file may store its frames in any order
        groups = [sorted(group, key=lambda f: f.indices) for group in groups]
    return groups


def _check_gaps(stack: Stack) -> None:
    """Raise if the uneven gaps of `stack` indicate missing slices or separate slabs."""
    frames, gaps = stack.volumes[0], np.diff(stack.slice_offsets)
    steps, widest = gaps / gaps.min(), gaps.argmax()
    instance_steps = np.abs(np.diff([frame.order[2] for frame in frames]))
    is_consecutive = instance_steps.min() == instance_steps.max() > 0
    has_integer_steps = (
        steps[widest] > 1.5 and np.abs(steps - steps.round()).max() < SPACING_TOLERANCE
    )
    # Renumbering hides a missing slice, but one wide gap among equal ones reveals it.
    has_one_change = np.count_nonzero(np.diff(steps.round())) == 1
    is_intentional = is_consecutive and has_one_change and np.sum(steps > 1.5) > 1
    if has_integer_steps and not is_intentional:
        before, after = map(_get_file_name, frames[widest : widest + 2])
        reason = f"has slices missing between '{before}' and '{after}'"
        raise IncompleteSeriesError(stack.name, reason)
    positions = np.array([frame.position for frame in frames])
    line = np.outer(np.cumsum([0, *gaps]) / gaps.sum(), positions[-1] - positions[0])
    if np.abs(positions - positions[0] - line).max() > SPACING_TOLERANCE * gaps.min():
        raise UnreadableSeriesError(
            stack.name, "has slices that are shifted against each other"
        )
    if steps[widest] > _MAX_GAP_RATIO:
        raise UnreadableSeriesError(
            stack.name, "has unevenly spaced slices, as of separate slabs"
        )


def _get_file_name(frame: Frame) -> str:
    return frame.pixels.path.name
