"""Parse the names of images, and decide whether several belong to one subject.

A name is that of a file without its suffix, a directory, a layer or a channel.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

CONTRASTS = ("t1", "t2", "pd", "flair", "t1ce")

# Unless noted, patterns match the output of `normalize_name`.
_NO_NUMBER = r"(?! \d+(?![a-z0-9]))"
"""Rejects an abbreviation that a number follows: PD_012 names a subject."""
_CONTRAST_PATTERNS = {
    "t1": r"t1(?:w|wi|n|pre)?|mp2?rage|spgr|fspgr|bravo|unit1",
    "t2": r"t2(?:w|wi|tse(?:tra|sag|cor)?)?",
    "pd": rf"pd{_NO_NUMBER}|pdwi?|proton density",
    "flair": r"(?:t2w?)?flair|t2f|dark ?fluid|da fl|tirm",
    "t1ce": r"t1w?(?:ce|c|gd|gad|post|ks|km)|(?:ce|c)t1w?",
}
_CONTRAST_AGENT = r"ce|gd|gad|gado|gadolinium|post ?(?:contrast|gd|gad)|w?post|\+ ?c"
_OTHER_WEIGHTINGS = (
    r"t2 ?(?:\*|starw?)|t2w? (?:fl[23]d|me2d|gre|ffe)|(?:t1|t2|pd) ?(?:map|mapping|rho)"
    r"|inv ?[12]|(?<=mp2rage )(?:\w+ )*t1(?! ?w)|t1 images|qt[12]|stir|swi|dir"
)
"""Images whose names may contain a contrast, but which have another weighting."""
_MODALITIES = (
    r"dwi|dti|diff|diffusion|trace|tracew|bval|b ?(?:0|[1-9]\d*0)|hbv|dce|dsc|asl"
    r"|perf|perfusion|r?cb[fv]|mtt|ttp|tmax|ktrans|kep|iauc|suv|qsm|mtr|mtsat|tof|bold"
    r"|r[12](?:s|star|map)|pdt2|uni|psir|water|fat|(?:in|out|opp) ?phase|locali[sz]er"
    rf"|scout|survey|(?:ct|pet|fa|md|ve|vp){_NO_NUMBER}"
)
_ADC = re.compile(r"adc(?![a-z0-9])")
_VARIANTS = (
    r"(?:echo|te|ti|flip|inv|phase|ph|dyn|dce|ch|channel|band) ?\d+|(?<= )e\d"
    r"|mag|magnitude|phase|(?<= )ph|real|imag|imaginary|red|green|blue"
)
"""Words that distinguish two channels of the same contrast."""
_QUALIFIERS = (
    r"ax|axial|tra|sag|sagittal|cor|coronal|[23]d|iso|\d+ ?mm|[tf]se|se|space|cube|fs"
    r"|wip|mri?|brain|head|bet|masked|(?:skull ?)?stripped|n4|corrected|restore|raw"
    r"|orig|native|norm|normali[sz]ed|(?:co)?reg|registered|aligned|resampled|map"
)
"""Acquisition and preprocessing terms, which never identify a subject."""
_SESSION = (
    r"(?:ses|session|visit|v|tp|time ?point|study|exam|day|week|wk|month|year) ?\d+"
    r"|baseline|bl|(?:follow ?up|fu)(?: ?\d+)?|before|after|rescan|retest"
    r"|(?:pre|post) ?(?:op|rt|tx|treatment|therapy|surgery)"
    r"|(?<!\d)(?:19|20)\d\d(?: ?[01]\d ?[0-3]\d)?"
)
_TIMING_OR_DIXON = (
    r"(?:in|out|of|opp|opposed|arterial|art|venous|portal|delayed|early|late|pre|post"
    r"|contrast|hepatobiliary|equilibrium|nephrographic|excretory|multi|single|dual"
    r"|first|second|third|\d(?:st|nd|rd|th)) phase"
    r"|phase (?:\d+|i+|sensitive|contrast|arterial|venous|portal|delayed)"
)
"""Uses of "phase" for a magnitude image."""
_COMPLEX_PARTS = {
    "phase": r"phase(?:diff|map)?|(?:(?<= )|^(?=\w+$))(?:ph|pha|phmag)(?! \d+$)",
    "real": r"(?:(?<= )|^(?=\w+$))real",
    "imag": r"imag|imaginary",
}
"""As BIDS and dcm2niix spell them. A leading ``ph`` or ``real`` names a subject."""
_GLOBAL_ENTITY_KEYS = r"(?i:sub|ses|task)"
"""BIDS entity keys that are also recognized in names that are not BIDS."""
_OPAQUE_ENTITY_KEYS = rf"{_GLOBAL_ENTITY_KEYS}|run|space|chunk|res|desc|from|to"
"""BIDS entities whose values may be any word, as in ``sub-PD`` or ``space-T1w``."""
_ENTITY_KEYS = rf"{_OPAQUE_ENTITY_KEYS}|acq|ce|rec|echo|flip|inv|mt|part|dir|label"
_ENTITY = r"(?<![A-Za-z0-9])({})-([A-Za-z0-9+]+)(?=_|$)"

_NATIVE_SPACES = ("", "orig", "native", "scanner", "individual", "anat", "T1w")


@dataclass(frozen=True)
class ParsedName:
    """The components of an image name; see `parse_image_name`.

    Attributes
    ----------
    entities
        The BIDS entities, such as ``{"sub": "01", "echo": "2"}``.
    subject, session
        The words that appear to identify the subject and the session; may be empty.
    contrast
        One of `CONTRASTS`, or None unless the name states exactly one.
    kind
        The words that identify the image type: a contrast, "adc", "echo2" and so on.
    qualifiers
        Acquisition and preprocessing terms, such as "sag" or "registered".
    is_other_modality
        Whether the name states an image type that is not in `CONTRASTS`.
    description
        The text without the entities whose values are arbitrary, such as ``sub``.
    complex_part
        "phase", "real" or "imag"; empty for a magnitude image.
    """

    text: str
    entities: Mapping[str, str]
    subject: str
    session: str
    contrast: str | None
    kind: frozenset[str]
    qualifiers: frozenset[str]
    is_other_modality: bool
    description: str
    complex_part: str


@lru_cache(maxsize=4096)
def parse_image_name(name: str) -> ParsedName:
    """Parse `name`, which must have no file suffix."""
    text = re.sub(r" [(\[]\d+[)\]]$", "", name)  # the number of a repeated name
    is_bids = re.match(_ENTITY.format(_ENTITY_KEYS) + "_", text)
    pairs = re.findall(
        _ENTITY.format(_ENTITY_KEYS if is_bids else _GLOBAL_ENTITY_KEYS), text
    )
    entities = {key.lower(): value for key, value in pairs}
    text = re.sub(
        _ENTITY.format(_OPAQUE_ENTITY_KEYS if is_bids else _GLOBAL_ENTITY_KEYS) + "_",
        " ",
        text,
    )
    normalized = normalize_name(text)
    complex_part = _find_complex_part(text, entities)
    contrast = None if complex_part else _parse_contrast(normalized)
    # Archives drop the spaces of a series' name, which leaves ADC at its end.
    modalities = _find_words(f"{_OTHER_WEIGHTINGS}|{_MODALITIES}", normalized) + list(
        _ADC.finditer(normalized)
    )
    contrasts = _find_words("|".join(_CONTRAST_PATTERNS.values()), normalized)
    variants, qualifiers = (
        _find_words(_VARIANTS, normalized),
        _find_words(_QUALIFIERS, normalized),
    )
    kind_matches = [*contrasts, *modalities, *variants]
    # In a T1 or DCE name, "pre" and "post" refer to the contrast agent, not to a
    # session.
    is_pre_post_contrast = contrast in ("t1", "t1ce") or "dce" in normalized
    sessions = _find_words(
        _SESSION if is_pre_post_contrast else f"{_SESSION}|pre|post", normalized
    )
    kind = _get_compact_texts([*modalities, *variants]) | (
        {contrast} if contrast else _get_compact_texts(contrasts)
    )
    if complex_part:
        kind.add(complex_part)
    if is_bids:
        kind |= {entities[k] for k in ("acq", "rec", "mt") if k in entities}
        subject = ""
    else:
        subject = _parse_subject(normalized, kind_matches, [*qualifiers, *sessions])
    versions = [f"{k}-{entities[k]}" for k in ("desc", "run", "res") if k in entities]
    return ParsedName(
        text=name,
        entities=entities,
        subject=f"sub {entities['sub'].lower()}" if "sub" in entities else subject,
        session=entities.get(
            "ses", " ".join(sorted(_get_compact_texts(sessions)))
        ).lower(),
        contrast=contrast,
        kind=frozenset(kind),
        qualifiers=frozenset({*_get_compact_texts(qualifiers), *versions}),
        is_other_modality=bool(modalities or complex_part) and contrast is None,
        description=text,
        complex_part=complex_part,
    )


def get_contrast(name: str) -> str | None:
    """Return the contrast that `name` states, or None unless it states exactly one."""
    return parse_image_name(name).contrast


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with single spaces in place of punctuation."""
    return re.sub(r"(?:[^\w+*]|_)+", " ", name.casefold()).strip()


def _find_words(pattern: str, normalized: str) -> list[re.Match[str]]:
    """Return the matches of `pattern` that are whole words of `normalized`."""
    return list(
        re.finditer(rf"(?:(?<![a-z])|(?=\+))(?:{pattern})(?![a-z0-9])", normalized)
    )


def _get_compact_texts(matches: list[re.Match[str]]) -> set[str]:
    """Return the text of each of `matches`, without spaces."""
    return {match[0].replace(" ", "") for match in matches}


def _find_complex_part(text: str, entities: Mapping[str, str]) -> str:
    """Return "phase", "real" or "imag" if `text` or `entities` state it, else ""."""
    if entities.get("part") in _COMPLEX_PARTS:
        return entities["part"]
    normalized = normalize_name(re.sub(_ENTITY.format("acq|rec"), "", text))
    normalized = re.sub(rf"(?<![a-z])(?:{_TIMING_OR_DIXON})(?![a-z])", "", normalized)
    parts = (
        part
        for part, pattern in _COMPLEX_PARTS.items()
        if _find_words(pattern, normalized)
    )
    return next(parts, "")


def _parse_contrast(normalized: str) -> str | None:
    if _find_words(_OTHER_WEIGHTINGS, normalized):
        return None
    contrasts = {
        c
        for c, pattern in _CONTRAST_PATTERNS.items()
        if _find_words(pattern, normalized)
    }
    if "flair" in contrasts:  # a "T1 FLAIR" has the contrast of a T1
        contrasts -= {"flair"} if "t1" in contrasts else {"t2"}
    if "t1ce" in contrasts or (
        "t1" in contrasts and _find_words(_CONTRAST_AGENT, normalized)
    ):
        contrasts = contrasts - {"t1"} | {"t1ce"}
    return contrasts.pop() if len(contrasts) == 1 else None


def _parse_subject(
    normalized: str,
    kind_matches: list[re.Match[str]],
    other_matches: list[re.Match[str]],
) -> str:
    """Return the unrecognized words before the image type, or a numbered word after it.

    `kind_matches` locate the image type in `normalized`, and `other_matches` the
    qualifiers and sessions.
    """
    for match in (
        *kind_matches,
        *other_matches,
        *_find_words(f"{_CONTRAST_AGENT}|pre", normalized),
    ):
        normalized = (
            normalized[: match.start()]
            + " " * len(match[0])
            + normalized[match.end() :]
        )
    start = min((match.start() for match in kind_matches), default=len(normalized))
    before, after = (
        normalize_name(normalized[:start]),
        normalize_name(normalized[start:]),
    )
    # In a protocol name, such as t2_tse_tra_p2, a numbered word is a scan parameter.
    is_numbered = (
        not other_matches
        and len(kind_matches) == 1
        and re.fullmatch(r"[a-z]+ ?\d+", after)
    )
    return before or (after if is_numbered else "")


def get_template_space(name: ParsedName) -> str:
    """Return the template in the ``space`` entity of `name`; empty for native space."""
    space = name.entities.get("space", "")
    return "" if space in _NATIVE_SPACES else space


def find_explicit_conflict(a: ParsedName, b: ParsedName) -> str:
    """Return how `a` and `b` differ in subject, session, space or chunk, or ""."""
    chunks = [name.entities.get("chunk") for name in (a, b)]
    are_numbered = all(
        re.match(r"sub |(subj|patient|case)\D*\d", n.subject) for n in (a, b)
    )
    if are_numbered and not _is_word_prefix(a.subject, b.subject):
        return "are of different subjects"
    if a.session and b.session and a.session != b.session:
        return "are of different visits"
    if get_template_space(a) != get_template_space(b):
        return "lie in different spaces"
    return "are different chunks" if chunks[0] != chunks[1] else ""


def find_name_conflict(names: Sequence[str], allow_series_numbers: bool = False) -> str:
    """Return evidence that `names` are not the channels of one subject, or "".

    With `allow_series_numbers`, a short leading number is a scanner's series number and
    does not identify a subject.
    """
    for a, b in combinations(map(parse_image_name, names), 2):
        if reason := find_explicit_conflict(a, b) or _find_implicit_conflict(
            a, b, allow_series_numbers
        ):
            return f"'{a.text}' and '{b.text}' {reason}"
    return ""


def find_subject_mismatch(names: Sequence[str], directory_name: str) -> str:
    """Return an error if a name contradicts `directory_name`'s subject, else ""."""
    directory = parse_image_name(directory_name)
    parsed_names = [parse_image_name(name) for name in names]
    # A bare number may be a series number, unless a file has the directory's number.
    compare_numbers = not directory.subject.isdigit() or directory.subject in {
        n.subject for n in parsed_names
    }
    for name in parsed_names:
        has_other_entity = any(
            directory.entities.get(key, value).lower() != value.lower()
            for key, value in name.entities.items()
        )
        if has_other_entity or (
            compare_numbers and _differ_only_in_numbers(directory.subject, name.subject)
        ):
            return (
                f"'{name.text}' is named for another subject or visit than "
                f"'{directory_name}'"
            )
    return ""


def find_grouping_ambiguity(
    names: Sequence[str],
    common_names: Collection[str] = (),
    allow_series_numbers: bool = False,
) -> str:
    """Return why `names` cannot be shown to be one subject's channels, or "".

    This is stricter than `find_name_conflict`: the names must also state their image
    types. `common_names`, which most subjects of a cohort have, are exempt from that.
    """
    if reason := find_name_conflict(names, allow_series_numbers):
        return reason
    parsed_names = [
        parse_image_name(name) for name in names if name not in common_names
    ]
    subjects = [
        n.subject
        for n in parsed_names
        if n.kind and not (allow_series_numbers and _is_series_number(n))
    ]
    if (
        allow_series_numbers
        and any(name.kind for name in map(parse_image_name, names))
        and not any(subjects)
    ):
        return ""
    for a, b in combinations(parsed_names, 2):
        # A name without a subject, such as t1, implies that the directory is the
        # subject.
        have_same_subject = any(
            _is_word_prefix(subject, a.subject) and _is_word_prefix(subject, b.subject)
            for subject in subjects
        )
        if not have_same_subject or (
            a.kind and b.kind and not _is_word_prefix(a.subject, b.subject)
        ):
            return (
                f"nothing in '{a.text}' and '{b.text}' shows them to be of one subject"
            )
    return ""


def _find_implicit_conflict(
    a: ParsedName, b: ParsedName, allow_series_numbers: bool
) -> str:
    """Return evidence of two subjects from equal image types or numbering, or ""."""
    if a.kind and (a.kind, a.qualifiers) == (b.kind, b.qualifiers):
        return "are the same kind of image"
    if (
        allow_series_numbers
        and a.kind
        and b.kind
        and _is_series_number(a)
        and _is_series_number(b)
    ):
        return ""
    return "differ by a number" if _differ_only_in_numbers(a.subject, b.subject) else ""


def _is_series_number(name: ParsedName) -> bool:
    return name.subject.isdigit() and len(name.subject) <= 4


def _differ_only_in_numbers(first: str, second: str) -> bool:
    """Return whether two names are equal but for their numbers, as p1 and p2 are."""
    a, b = (re.split(r" ?0*(\d+) ?", normalize_name(name)) for name in (first, second))
    return a != b and a[::2] == b[::2]


def _is_word_prefix(first: str, second: str) -> bool:
    """Return whether either name consists of the leading words of the other."""
    return all(a == b for a, b in zip(first.split(), second.split(), strict=False))
