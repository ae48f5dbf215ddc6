"""Detect each channel's MR contrast from its voxels, with its name as a hint."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from ..core.errors import InputError
from ..core.image_names import CONTRASTS, get_contrast
from ..core.image_roles import is_mask_name, is_phase_name
from ..core.volume import quote_names
from ..preprocess.pipeline import MATCH, PipelineState, Stage
from ..preprocess.sample import Sample
from ..preprocess.scan import Estimate, Quality, Scan
from .atlas_fit import AtlasFit

Contrast = Literal["t1", "t2", "pd", "flair", "t1ce"]
Contrasts = str | Sequence[str] | Mapping[str, str] | None
CONTRAST_TITLES = {"t1": "T1", "t1ce": "T1ce", "t2": "T2", "pd": "PD", "flair": "FLAIR"}

_SAMPLE_SIZE = 30_000
_MIN_TISSUE_VOXELS = 10
"""Minimum number of voxels with a prior above 0.7 for each tissue."""
_PRIOR_EXPONENT = 6
"""Priors are raised to this power, so that only confident voxels have weight."""
_MAX_DARK_CSF_RATIO, _MIN_BRIGHT_CSF_RATIO = 0.85, 1.45
"""CSF-to-tissue intensity ratio: below the first in T1 and FLAIR, above the second in
T2.
"""
_HINT_TOLERANCE = 1.15
"""A hint is accepted if the CSF ratio is within this factor of its threshold."""
_MIN_GREY_WHITE_RATIO = 1.05
"""Grey and white matter within this factor do not distinguish T1 from FLAIR."""
_TISSUE_QUANTILES = (0.5, 0.7, 0.5)
"""The quantile to take for each tissue. CSF darkens much cortex in T1 and FLAIR."""
_MIN_ENHANCEMENT_RATIO = 1.1
"""Minimum ratio of a T1ce's peak, relative to white matter, to the T1's."""


class DetectedContrasts(Estimate, kind="contrasts"):
    """Each channel's contrast, and warnings where it contradicts the hint."""

    contrasts: tuple[Contrast, ...]
    corrections: tuple[str, ...] = ()

    def assess_quality(self) -> Quality:
        return Quality(concerns=self.corrections)


class ContrastCheck(Stage, kind="contrast check"):
    """Adds `DetectedContrasts`; without the atlas, these are the hints.

    Attributes
    ----------
    hints
        Each channel's declared contrast, or None.
    strict
        Whether a channel that contradicts its hint is an error, as for a fitted model.
    """

    order = MATCH + 1

    hints: tuple[Contrast | None, ...]
    strict: bool = False

    def run(self, state: PipelineState) -> None:
        scan, names = state.scan, state.scan.volume.names
        if len(self.hints) != len(names):
            raise InputError(
                f"The model is damaged: it has {len(self.hints)} contrasts for "
                f"{len(names)} channels."
            )
        contrasts, corrections = list(self.hints), []
        if scan.find_estimate(AtlasFit) is not None:
            contrasts = _detect_contrasts(scan, state.mask_sample, contrasts)
        for name, hint, detected in zip(names, self.hints, contrasts, strict=True):
            if detected is None:
                raise InputError(
                    f"The name '{name}' does not tell its contrast, and without the "
                    "atlas nor do its voxels; give the contrasts of "
                    f"{quote_names(names)} in that order, from {', '.join(CONTRASTS)}."
                )
            if hint not in (None, detected):
                assert hint is not None
                actual, declared = CONTRAST_TITLES[detected], CONTRAST_TITLES[hint]
                mismatch = f"'{name}' looks like {actual}, not {declared}"
                if self.strict:
                    raise InputError(f"{mismatch} as the model needs.")
                corrections.append(f"{mismatch}, and was used as what it looks like.")
        state.add_estimate(
            DetectedContrasts(contrasts=contrasts, corrections=corrections)  # type: ignore[arg-type]
        )


def get_contrast_channels(scan: Scan) -> dict[str, int]:
    """Return the index of the first non-constant channel of each contrast."""
    detected = scan.find_estimate(DetectedContrasts)
    assert detected is not None
    channels: dict[str, int] = {}
    for c in np.flatnonzero(scan.scaling.scale).tolist():
        channels.setdefault(detected.contrasts[c], c)
    return channels


def get_contrast_hints(
    names: Sequence[str], contrasts: Contrasts = None
) -> dict[str, str | None]:
    """Return the channels to use, each with its declared contrast or None.

    Those named like a mask, a segmentation or a phase image are excluded, unless
    `contrasts` lists them.

    Parameters
    ----------
    contrasts
        One contrast for each channel in order, or a dict by channel name.
    """
    explicit, hints = _parse_contrasts_argument(names, contrasts), {}
    for name in (name for name in names if name in explicit or _may_be_anatomy(name)):
        hints[name] = get_contrast(explicit.get(name, name))
        if hints[name] is None and name in explicit:
            raise InputError(
                f"'{explicit[name]}' is not a contrast; "
                f"choose from {quote_names(CONTRASTS)}."
            )
    if not hints:
        raise InputError(
            f"Only masks or segmentations, or phase images, were given, to judge by "
            f"the names {quote_names(names)}; give scans, or give the contrasts."
        )
    return hints


def _may_be_anatomy(name: str) -> bool:
    return not (is_mask_name(name) or is_phase_name(name))


def _parse_contrasts_argument(
    names: Sequence[str], contrasts: Contrasts
) -> dict[str, str]:
    if contrasts is None:
        return {}
    if isinstance(contrasts, Mapping):
        for name in contrasts:
            if name not in names:
                raise InputError(
                    f"There is no channel '{name}', only {quote_names(names)}."
                )
        return {name: str(contrast) for name, contrast in contrasts.items()}
    listed = (
        contrasts.split(",")
        if isinstance(contrasts, str)
        else list(map(str, contrasts))
    )
    for channels in (names, [name for name in names if _may_be_anatomy(name)]):
        if len(channels) == len(listed):
            return dict(zip(channels, listed, strict=True))
    raise InputError(
        f"Give one contrast for each of {quote_names(names)}, not {len(listed)} in all."
    )


def has_every_tissue(priors: np.ndarray) -> bool:
    """Return whether `priors` include all tissues; a small mask may not."""
    return bool((priors[:3] > 0.7).sum(axis=1).min() >= _MIN_TISSUE_VOXELS)


def estimate_tissue_values(
    x: np.ndarray, priors: np.ndarray, quantiles: Sequence[float] = (0.5, 0.5, 0.5)
) -> np.ndarray:
    """Return (tissue, feature) `quantiles` of `x`, weighted by `priors`."""
    weights = priors[:3].astype(float) ** _PRIOR_EXPONENT + 1e-30
    typical = np.empty((3, len(x)))
    for f, row in enumerate(x):
        order = np.argsort(row)
        totals = weights.take(order, axis=1).cumsum(axis=1)
        is_past_quantile = totals >= totals[:, -1:] * np.c_[list(quantiles)]
        typical[:, f] = row[order[is_past_quantile.argmax(axis=1)]]
    return typical


def _detect_contrasts(
    scan: Scan, voxels: Sample, hints: list[Contrast | None]
) -> list[Contrast | None]:
    atlas_fit = scan.find_estimate(AtlasFit)
    assert atlas_fit is not None
    voxels = voxels.take_every(len(voxels) // _SAMPLE_SIZE + 1)
    x = scan.scaling.to_features(scan.correct_bias(voxels))[:, 0]
    priors = atlas_fit.priors(voxels.get_voxel_indices())
    if not has_every_tissue(priors):
        return hints
    typical = estimate_tissue_values(x, priors, _TISSUE_QUANTILES).clip(min=1e-3)
    features = list(scan.scaling.feature_of)
    contrasts: list[Contrast | None] = [
        _classify_contrast(typical[:, f], hint) if scale else hint or "t1"
        for f, hint, scale in zip(features, hints, scan.scaling.scale, strict=True)
    ]
    # Enhancement is detectable only relative to a pre-contrast T1.
    peaks = (np.quantile(x, 0.998, axis=1) / typical[2])[features]
    t1_channels = [c for c, contrast in enumerate(contrasts) if contrast == "t1"]
    for c in (c for c in t1_channels if hints[c] is None):
        if peaks[c] > _MIN_ENHANCEMENT_RATIO * peaks[t1_channels].min():
            contrasts[c] = "t1ce"
    return contrasts


def _classify_contrast(tissue_values: np.ndarray, hint: Contrast | None) -> Contrast:
    """Return `hint` if `tissue_values` allow it, or else the likeliest contrast."""
    csf, grey, white = tissue_values
    csf_ratio = csf / np.sqrt(grey * white)
    is_csf_dark = csf_ratio < _MAX_DARK_CSF_RATIO * _HINT_TOLERANCE
    allowed = {
        "t1": is_csf_dark and grey < white * _MIN_GREY_WHITE_RATIO,
        "t1ce": is_csf_dark and grey < white * _MIN_GREY_WHITE_RATIO**2,
        "flair": is_csf_dark and white < grey * _MIN_GREY_WHITE_RATIO,
        "pd": 1 / _MIN_BRIGHT_CSF_RATIO
        < csf_ratio
        < _MIN_BRIGHT_CSF_RATIO * _HINT_TOLERANCE
        and white < grey,
        "t2": csf_ratio > _MIN_BRIGHT_CSF_RATIO / _HINT_TOLERANCE,
    }
    if hint is not None and allowed[hint]:
        return hint
    if csf_ratio > _MIN_BRIGHT_CSF_RATIO:
        return "t2"
    if white > grey and csf_ratio < 1:
        return "t1"
    return "flair" if csf_ratio < _MAX_DARK_CSF_RATIO else "pd"
