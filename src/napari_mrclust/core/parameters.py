"""Describe the fields of a method or options record for forms, commands and docs."""

import dataclasses
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from annotated_types import Interval


@dataclasses.dataclass(frozen=True)
class Help:
    """The user-facing description of a parameter."""

    text: str
    label: str | None = None
    advanced: bool = False
    """Whether the dock puts the control in its collapsed section."""
    in_form: bool = True
    """Whether the dock generates a control for the parameter."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One field of a record."""

    name: str
    type: type
    """int, float, bool, str or tuple; ``X | None`` is reported as X."""
    default: Any
    bounds: Interval
    choices: tuple[str, ...]
    """The permitted strings. A bool that has some accepts them too, as in "auto"."""
    help: Help

    @property
    def label(self) -> str:
        return self.help.label or self.name.replace("_", " ").capitalize()


def parameters(cls: Any) -> list[Parameter]:
    """Describe each field of the record `cls`; all must be annotated with `Help`."""
    hints = get_type_hints(cls, include_extras=True)
    descriptions = []
    for field in dataclasses.fields(cls):
        hint, *metadata = get_args(hints[field.name])
        if isinstance(hint, UnionType):
            (hint,) = set(get_args(hint)) - {NoneType}
        literals = get_args(hint) if get_origin(hint) is Literal else ()
        metadata_by_type: dict[type, Any] = {type(item): item for item in metadata}
        descriptions.append(
            Parameter(
                name=field.name,
                type=type(literals[0]) if literals else get_origin(hint) or hint,
                default=field.default,
                bounds=metadata_by_type.get(Interval, Interval()),
                choices=tuple(value for value in literals if isinstance(value, str)),
                help=metadata_by_type[Help],
            )
        )
    return descriptions
