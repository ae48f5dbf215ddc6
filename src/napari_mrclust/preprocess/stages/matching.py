"""Map a scan into the feature space of the scan that a model was fitted on.

Scans are matched on their medians inside the mask or, if that is small, on a
`Reference`: intensities inside a tumour differ between patients for the very reasons
that are being studied, whereas the surrounding tissue is comparable.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np

from ...core.errors import InputError
from ...core.image_roles import get_quantity
from ...core.records import Axes, Deferred, Floats, Record
from ...core.volume import quote_names
from ...io.maps import load_mask
from ..masks import Mask, is_set
from ..pipeline import MATCH, PipelineState, Stage
from ..sample import Sample, sample_mask
from ..scaling import Scaling
from .masking import estimate_background
from .normalization import estimate_scaling

_MIN_OUTSIDE_FRACTION = 0.3
"""With a smaller fraction of tissue outside the mask, the scan is a cut-out."""
_MIN_REFERENCE_VOXELS = 20
_SAMPLE_SIZE = 20_000
"""Maximum number of masked voxels from which medians are computed."""
_DEFAULT_MAX_RATIO = 30.0
"""Below 60, which separates 1/s from 1/min; perfusion varies widely between tumours."""
_MAX_RATIOS = {"adc": 7.0, "md": 7.0, "susceptibility": np.inf}
"""Diffusivity varies less than tenfold. The median susceptibility is about zero."""


class Reference(Record, kind="reference"):
    """A scan's intensity scale, as two levels of each channel in input units.

    Attributes
    ----------
    place
        Where the median was taken: outside the mask, or in a region that was given.
    zero
        No signal. It is 0 unless values were shifted, as by z-scoring.
    """

    place: Literal["outside", "given"]
    zero: Annotated[Floats, Axes("channel")]
    median: Annotated[Floats, Axes("channel")]

    def transfer_scaling(self, scaling: Scaling, other: Reference) -> Scaling:
        """Adapt `scaling` so that the levels of `other` give equal features."""
        signal, other_signal = self.median - self.zero, other.median - other.zero
        has_signal = (signal > 0) & (other_signal > 0)
        gain = np.divide(
            other_signal, signal, out=np.ones(len(signal)), where=has_signal
        )
        offset = other.zero + gain * (scaling.offset - self.zero)
        return replace(
            scaling,
            offset=np.where(has_signal, offset, scaling.offset),
            scale=gain * scaling.scale,
        )


def defer_fitted_reference(state: PipelineState) -> Deferred[Reference | None]:
    """Return a fitted scan's reference; None if it is matched in its mask.

    Only `apply` and saving need it, so it is computed on first use, from a sample that
    is drawn now.
    """
    if state.inputs.get("reference_region") is not None:
        return Deferred.from_value(measure_reference_region(state))
    if not state.is_region:
        return Deferred.from_value(None)
    return Deferred(partial(_try_measure_outside, state.surroundings_sample))


def measure_outside_mask(state: PipelineState) -> Reference:
    """Measure the levels outside a small mask, or else those of all tissue."""
    surroundings = state.surroundings_sample
    reference = (
        _try_measure_outside(surroundings)
        if state.is_region
        else _measure_reference(_select_foreground(surroundings), surroundings)
    )
    if reference is None:
        raise InputError(
            "The model matches scans on the tissue outside the mask, and this scan "
            "has too little; give the uncut scan, or turn adapt off."
        )
    return reference


def measure_reference_region(state: PipelineState) -> Reference:
    """Measure the levels inside the user's `reference_region`."""
    region_input, volume = state.inputs.get("reference_region"), state.scan.volume
    if region_input is None:
        raise InputError(
            "The model matches scans on a reference region; give this scan's."
        )
    region, notes = load_mask(region_input, volume, "reference region")
    state.update_scan(*notes)
    region_sample = sample_mask(
        volume, Mask("", region), state.seed, volume_sample=state.volume_sample
    )
    if not len(region_sample):
        raise InputError("The reference region is empty.")
    tissue = _measure_reference(
        _select_foreground(state.surroundings_sample), state.surroundings_sample
    )
    zero = np.zeros(len(volume.names)) if tissue is None else tissue.zero
    return Reference(
        place="given",
        zero=zero,
        median=np.median(region_sample.get_inside_values(), axis=1),
    )


def _select_foreground(surroundings: Sample) -> Sample:
    finite_sample = surroundings.select_finite()
    background, _ = estimate_background(finite_sample)
    return (
        finite_sample
        if background is None
        else finite_sample.select_objects(
            background.is_foreground(finite_sample.channels)[0]
        )
    )


def _try_measure_outside(surroundings: Sample) -> Reference | None:
    """Measure the tissue outside the mask; return None if there is too little."""
    # Values that cannot be scaled, such as a fill of -3e38, are no reference.
    with suppress(InputError):
        tissue = _select_foreground(surroundings)
        outside = tissue.select_objects(~is_set(tissue.get_extras(1)[0][0]))
        if len(outside) >= _MIN_OUTSIDE_FRACTION * len(tissue):
            return _measure_reference(outside, surroundings)
    return None


def _measure_reference(tissue: Sample, surroundings: Sample) -> Reference | None:
    """Return the zero and median of `tissue`; None if small or constant."""
    values = tissue.get_inside_values()
    if values.shape[1] < _MIN_REFERENCE_VOXELS or not np.ptp(values, axis=1).any():
        return None
    surrounding_values = surroundings.channels if values.min() < 0 else None
    scaling = estimate_scaling(values, surroundings=surrounding_values)
    median = scaling.to_input(scaling.compute_medians(values)[None])[0]
    return Reference(place="outside", zero=scaling.offset, median=median)


class Matching(Stage, kind="matching"):
    """Replaces the scan's own scaling by the fitted scan's, which carries over.

    Attributes
    ----------
    scaling, medians
        The fitted scan's scaling and `reference_medians`.
    reference
        Its levels, if scans are matched elsewhere than inside their masks.
    adapt
        Whether each channel is scaled so that its median matches.
    quantitative
        The channels that are not, since their values mean the same in every scan.
    lost_mask
        Whether the model was fitted inside a mask that this scan lacks.
    """

    order = MATCH

    scaling: Scaling
    medians: Annotated[Floats, Axes("place", "feature")]
    reference: Reference | None = None
    adapt: bool = True
    quantitative: tuple[int, ...] = ()
    lost_mask: bool = False

    def run(self, state: PipelineState) -> None:
        scan, scaling = state.scan, self.scaling
        for c in scaling.used:
            if scan.scaling.scale[c] == 0:
                name = scan.volume.names[c]
                raise InputError(
                    f"Channel '{name}' is constant, and the model needs it."
                )
        if self.quantitative and (
            mismatch := find_unit_mismatch(
                scan.volume.names,
                self.quantitative,
                scan.scaling.to_input(defer_reference_medians(state).value),
                scaling.to_input(self.medians),
            )
        ):
            raise InputError(mismatch)
        exempt = self.quantitative if self.adapt else range(len(scaling.scale))
        matched = [c for c in scaling.used if c not in exempt]
        if matched and self.reference is not None:
            has_region = self.reference.place == "given"
            scan_reference = (
                measure_reference_region(state)
                if has_region
                else measure_outside_mask(state)
            )
            scaling = self.reference.transfer_scaling(scaling, scan_reference)
            state.update_scan(
                *_describe_matching(scan_reference, matched, scan.volume.names)
            )
        elif matched:
            # Without the user's mask, a whole head compares with the fitted whole head.
            is_stripped = (
                scan.mask.background is not None
                and scan.mask.background.scaling is None
            )
            row = int(self.lost_mask and not is_stripped)
            values = _subsample_values(state.mask_sample, state.surroundings_sample)[
                row
            ]
            scaling = scaling.match_medians(scan.scaling, values, self.medians[row])
        state.update_scan(
            scaling=restore_fitted_channels(exempt, scaling, self.scaling)
        )


def restore_fitted_channels(
    channels: Iterable[int], matched: Scaling, fitted: Scaling
) -> Scaling:
    """Return `matched`, with the offset and scale of `fitted` for `channels`."""
    is_restored = np.isin(np.arange(len(fitted.scale)), list(channels))
    return replace(
        matched,
        offset=np.where(is_restored, fitted.offset, matched.offset),
        scale=np.where(is_restored, fitted.scale, matched.scale),
    )


def _describe_matching(
    reference: Reference, matched: list[int], names: tuple[str, ...]
) -> Iterator[str]:
    where = (
        "in the reference region" if reference.place == "given" else "outside the mask"
    )
    blank_names = [
        names[c] for c in matched if reference.median[c] <= reference.zero[c]
    ]
    if matched_names := [names[c] for c in matched if names[c] not in blank_names]:
        yield (
            "Matched to the model by their medians "
            f"{where}: {quote_names(matched_names)}."
        )
    if blank_names:
        yield f"Left as they are, having no signal {where}: {quote_names(blank_names)}."


def defer_reference_medians(state: PipelineState) -> Deferred[np.ndarray]:
    """Return deferred (2, feature) medians: in the mask, and overall."""
    scaling, samples = (
        state.scan.scaling,
        (state.mask_sample, state.surroundings_sample),
    )
    return Deferred(
        lambda: np.array(
            [scaling.compute_medians(v) for v in _subsample_values(*samples)]
        )
    )


def _subsample_values(inside: Sample, surroundings: Sample) -> list[np.ndarray]:
    """Return (channel, voxel) subsamples of the mask and of the whole scan."""
    inside = inside.take_every(len(inside) // _SAMPLE_SIZE + 1)
    return [
        inside.get_inside_values(),
        (surroundings.select_finite() or inside).get_inside_values(),
    ]


def find_unit_mismatch(
    names: Sequence[str],
    channel_indices: Iterable[int],
    medians: np.ndarray,
    expected_medians: np.ndarray,
) -> str:
    """Describe the first channel that is in other units; empty if there is none.

    Parameters
    ----------
    medians, expected_medians
        (2, channel) in input units: inside the mask, and over the whole scan. A change
        of units scales both, whereas disease changes only the first.
    """
    for index in channel_indices:
        actual, expected = medians[:, index], expected_medians[:, index]
        if not (np.all(actual > 0) and np.all(expected > 0)):
            continue
        ratios, name = actual / expected, names[index]
        max_ratio = _MAX_RATIOS.get(get_quantity(name) or "", _DEFAULT_MAX_RATIO)
        if ratios.min() > max_ratio or ratios.max() < 1 / max_ratio:
            return (
                f"The quantitative map '{name}' is in other units than the model's: "
                f"its median is {actual[0]:.4g}, where about {expected[0]:.4g} is "
                "expected. Convert it to the units of the other scans."
            )
    return ""
