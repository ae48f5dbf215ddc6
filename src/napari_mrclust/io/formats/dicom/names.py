"""Derive channel names from series descriptions, without patient identifiers."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ....core.image_names import get_contrast, normalize_name

_OTHER_MODALITIES = ("adc", "dwi", "dti", "dce", "dsc", "swi", "asl")
"""Scan types that `get_contrast` does not return, and that identify no patient."""
_BEFORE_AGENT = re.compile(
    r"(?<![a-z])(?:(?:t1w?)?pre(?:contrast|gd|gad)?|native?|non ?contrast|without|wo)"
    r"(?![a-z])(?! ?(?:op|rt|tx|treatment|therapy|surgery))"
)


def append_contrast_agent(description: str) -> str:
    """Mark the `description` of a T1-weighted series as contrast-enhanced.

    Scanners may state the agent in every series of a study, so a description that
    says "pre" or "native" takes precedence.
    """
    if get_contrast(description) != "t1" or _BEFORE_AGENT.search(
        normalize_name(description)
    ):
        return description
    return f"{description} +C"


@lru_cache(maxsize=64)
def anonymize_description(
    description: str, patient_name: str, patient_numbers: Sequence[str]
) -> str:
    """Remove `patient_name`, its words and `patient_numbers` from `description`.

    Studies name subjects ``MS012_T1`` or ``S01^post``. Such a word stays if the
    description needs it to state its contrast.
    """
    text = description
    identifiers = {patient_name, *patient_numbers, *_split_words(patient_name)}
    for identifier in sorted(identifiers, key=lambda word: (-len(word), word)):
        if len(identifier) < 2:
            continue
        # A short word could be part of the sequence's name by chance.
        whole_word = rf"(?<![^\W_]){re.escape(identifier)}(?![^\W_])"
        pattern = re.compile(
            re.escape(identifier) if len(identifier) > 4 else whole_word, re.I
        )
        redacted = pattern.sub(" ", text)
        terms = _extract_contrast_terms(identifier)
        is_needed = (
            _get_scan_type(redacted) is None
            or terms.casefold() == identifier.casefold()
        )
        if (
            terms
            and is_needed
            and _get_scan_type(text) not in (None, _get_scan_type(redacted))
        ):
            redacted = pattern.sub(lambda m: _extract_contrast_terms(m[0]), text)
        text = redacted
    return " ".join(text.replace("^", " ").split()).strip(" _-,.")


def _split_words(text: str) -> list[str]:
    return re.split(r"[\W_]+", text)


def _extract_contrast_terms(text: str) -> str:
    return " ".join(filter(_is_contrast_term, _split_words(text)))


def _is_contrast_term(word: str) -> bool:
    """Return whether `word` names or modifies a contrast, and is no ID like MS012T1."""
    return sum(map(str.isdigit, word)) < 2 and (
        _get_scan_type(word) is not None or get_contrast(f"T1 {word}") != "t1"
    )


def _get_scan_type(text: str) -> str | None:
    modalities = (
        word for word in _split_words(text.casefold()) if word in _OTHER_MODALITIES
    )
    return get_contrast(text) or " ".join(modalities) or None
