"""Match requested channel names to the channel names of a scan."""

import re
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from .errors import InputError
from .image_names import ParsedName, normalize_name, parse_image_name
from .image_roles import get_quantity, is_mask_name
from .volume import quote_names


def match_names(
    names: Sequence[str],
    requested_names: Sequence[str],
    description: str = "The channel",
) -> list[str]:
    """Return the entry of `names` that matches each of `requested_names`.

    Prefer an equal name; then the longest common suffix of words, as ``sub-02_T1w`` for
    ``t1``; then the same contrast, as ``MPRAGE``. `description` starts the message of
    the `InputError` for a missing or ambiguous name.
    """
    matches: list[str] = []
    for name in requested_names:
        scores = {
            candidate: _score_name_match(name, candidate)
            for candidate in names
            if candidate not in matches
        }
        max_score = max(scores.values(), default=0)
        best_names = [
            candidate for candidate, score in scores.items() if score == max_score > 0
        ]
        if len(best_names) != 1:
            problem = "matches more than one of" if best_names else "is missing from"
            raise InputError(f"{description} '{name}' {problem} {quote_names(names)}.")
        matches += best_names
    return matches


def find_channel_indices(
    names: Sequence[str], requested_names: Sequence[str]
) -> tuple[int, ...]:
    """Return the indices in `names` that match one or several `requested_names`."""
    matches = match_names(
        names,
        [requested_names] if isinstance(requested_names, str) else requested_names,
    )
    return tuple(map(names.index, matches))


def _are_different_scans(requested: ParsedName, candidate: ParsedName) -> bool:
    """Return whether the names state different parts, quantities or parameters."""
    if requested.complex_part != candidate.complex_part:
        return True
    quantities = {get_quantity(name.text) for name in (requested, candidate)}
    if len(quantities - {None}) > 1:
        return True
    expected, actual = _get_parameters(requested), _get_parameters(candidate)
    if "sub" in requested.entities:  # a model's channel, named after the fitted file
        expected = {k: v for k, v in expected.items() if k not in ("acq", "rec")}
    return any(actual.get(key, value) != value for key, value in expected.items())


def _get_parameters(name: ParsedName) -> dict[str, str]:
    """Return the acquisition parameters in `name`, such as ``{"echo": "2"}``."""
    pairs = re.findall(
        r"(?<![a-z0-9])(echo|e|flip|inv|b|mt(?= ?o)) ?0*(\d+|on|off)(?![a-z0-9])",
        normalize_name(name.description),
    )
    parameters = {"echo" if key == "e" else key: value for key, value in pairs}
    labels = {k: v.casefold() for k, v in name.entities.items() if k in ("acq", "rec")}
    return parameters | labels


def _score_name_match(requested: str, candidate: str) -> float:
    """Return how well `candidate` matches `requested`; 0 if it does not match."""
    if requested == candidate:
        return float("inf")
    a, b = parse_image_name(requested), parse_image_name(candidate)
    if _are_different_scans(a, b):
        return 0
    if a.contrast != b.contrast and all(
        n.contrast or n.is_other_modality for n in (a, b)
    ):
        return 0
    reversed_words = [
        [
            re.sub(r"^(t1|t2|pd)w$", r"\1", word)
            for word in normalize_name(name).split()[::-1]
        ]
        for name in (requested, candidate)
    ]
    common_suffix = [
        w
        for w, _ in takewhile(
            lambda pair: eq(*pair), zip(*reversed_words, strict=False)
        )
    ]
    is_informative = reversed_words[0] == reversed_words[1] or any(
        not word.isdigit() for word in common_suffix
    )
    # The contrast counts for less than one word, and for less still if the candidate is
    # more specific, as diff_ADC is for adc.
    contrast_score = len(a.kind) / len(b.kind) / 2 if a.kind and a.kind <= b.kind else 0
    contrast_score *= is_mask_name(requested) == is_mask_name(candidate)
    return (
        len(common_suffix) * is_informative
        + (reversed_words[0] == reversed_words[1])
        + contrast_score
    )
