"""Classify a column, file or series as a channel, mask, phase or quantitative map."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from .image_names import normalize_name, parse_image_name

RESULT_MAPS = (
    "labels",
    "quantized",
    "typicality",
    "membership",
    "typicalities",
    "anomaly",
    "fractions",
    "residual",
    "supervoxels",
    "lesion_evidence",
    "bias_field",
    "corrected",
    "subsegments",
    "structure_labels",
    "mask",
    "result_mask",
)
"""File stems of the images in a saved result's directory."""

_MAX_LABEL_COUNT = 16
"""Exclusive upper bound on the number of distinct nonzero values in a label map."""
_MIN_PLATEAU_FRACTION = 0.25
"""Fraction of an interpolated mask's nonzero voxels that keep its maximum value."""

_MASK = re.compile(
    r"(?<![a-z])(?:"
    r"(?:[a-z]*(?:masks?|segmentations?)|(?:[adp]|prob|tumou?r|lesion)?seg|segm|segs"
    r"|segmented|aparc|wmparc|labels?|labelmap|(?:tumou?r|lesion)?(?:rois?|vois?)"
    r"|[gcp]tv[pnt]?|(?:ground)?truth|gold.?standard|consensus|contours?|outlines?"
    r"|delineations?|annotations?)"
    r"(?![a-z])"
    # Followed by a number and more, as in lesion07_t1, these name the subject.
    r"|(?:lesions?|tissues|gt)(?:(?![a-z0-9])|[0-9]+$)"
    r"|(?:tissue|gold)$)"
)
_REGION = re.compile(
    r"(?<![a-z])(?:tumou?rs?|glioma|metastas[ie]s|nodules?|cancer|infarct|core|o?edema"
    r"|necrosis|enhancing|cavity|target|regions?|reference|brain|prostate|gland|liver"
    r"|kidneys?|muscle|wt|tc|et|wm|gm|csf|nawm|wmh)(?![a-z])"
)
_QUANTITIES = {
    "expadc": r"e(?:xp|xponential)? ?adc(?:map)?",
    "adc": r"\w*adc(?:map)?|apparent diffusion coefficient",
    "t2star": r"t2 ?(?:\*|star|s) ?map(?:ping)?",
    "t1rho": r"t1 ?rho(?:map)?",
    "t1": r"t1 ?map(?:ping)?|qt1|t1 images",
    "t2": r"t2 ?map(?:ping)?|qt2",
    "r2star": r"r2 ?(?:\*|star|s)(?:map)?",
    "r1": r"r1 ?map",
    "r2": r"r2 ?map",
    "susceptibility": r"qsm|chi ?map",
    "ktrans": r"k ?trans(?:map)?",
    "fa": r"fractional anisotropy|famap",
    "md": r"mean diffusivity|mdmap",
    **{
        name: rf"{name}(?:map)?"
        for name in ("cbf", "cbv", "mtt", "ttp", "tmax", "kep", "iauc", "suv")
    },
    **{name: rf"{name}(?:map)?" for name in ("mtr", "mtsat", "mwf", "mtv", "pdff")},
}
"""Patterns by physical quantity. rCBV, M0 and PD maps have arbitrary units."""
_ABBREVIATION = re.compile(
    r"(?<![a-z0-9])(fa|md|rd|mk|ve|vp|r1|r2|ct)(?: (?:map|\d+ ?mm|[a-z]*reg\w*))*$"
)
"""These are also initials and scan parameters, so they count only at a name's end."""
_NORMALIZED = re.compile(r"(?<![a-z])(?:norm|normali[sz]ed|z ?scored?)(?![a-z])")


class ImageRole(Enum):
    """What an image is used as, according to its name."""

    CHANNEL = auto()
    """A weighted image in arbitrary units."""
    QUANTITATIVE = auto()
    """A channel in physical units, which is never rescaled between scans."""
    MASK = auto()
    """A mask or a segmentation."""
    PHASE = auto()
    """The phase, real or imaginary part of a complex image; never anatomy."""
    REGION = auto()
    """Named for a region, such as ``tumour``: `has_mask_values` decides."""
    UNKNOWN = auto()
    """The name states no role: a channel, but refused if `has_mask_values`."""


@lru_cache(maxsize=4096)
def classify_image(name: str) -> ImageRole:
    """Return the role that `name`, without a file suffix, states."""
    parsed = parse_image_name(name)
    text = re.sub(r"(?<![^_ ])(?:acq|rec|ce)-[^\W_]+_", "", parsed.description)
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()
    if _MASK.search(text):
        return ImageRole.MASK
    if parsed.complex_part:
        return ImageRole.PHASE
    if get_quantity(name) and not _NORMALIZED.search(text):
        return ImageRole.QUANTITATIVE
    if parsed.kind:
        return ImageRole.CHANNEL
    return ImageRole.REGION if _REGION.search(text) else ImageRole.UNKNOWN


def is_mask_name(name: str) -> bool:
    """Return whether `name` is that of a mask or a segmentation."""
    return classify_image(name) is ImageRole.MASK


def is_phase_name(name: str) -> bool:
    """Return whether `name` is that of a phase, real or imaginary image."""
    return classify_image(name) is ImageRole.PHASE


@lru_cache(maxsize=4096)
def get_quantity(name: str) -> str | None:
    """Return the physical quantity that `name` states, such as ``"adc"``."""
    parsed = parse_image_name(name)
    text = normalize_name(parsed.description)
    for quantity, pattern in _QUANTITIES.items():
        if re.search(rf"(?<![a-z])(?:{pattern})(?![a-z0-9])", text):
            return quantity
    match = _ABBREVIATION.search(text)
    return match[1] if match and parsed.contrast is None else None


def find_quantitative_channels(names: Iterable[str]) -> tuple[str, ...]:
    """Return those of `names` that are quantitative maps."""
    return tuple(n for n in names if classify_image(n) is ImageRole.QUANTITATIVE)


def has_mask_values(voxels: np.ndarray) -> bool:
    """Return whether `voxels` are a few labels, or an interpolated mask, on zeros."""
    foreground = voxels[np.isfinite(voxels) & (voxels != 0)]
    if foreground.size == voxels.size:
        return False
    if len(np.unique(foreground)) < _MAX_LABEL_COUNT:
        return True
    plateau_fraction = np.mean(foreground >= 0.999 * foreground.max())
    return bool(plateau_fraction >= _MIN_PLATEAU_FRACTION)
