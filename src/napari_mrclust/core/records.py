"""Frozen, validated dataclasses that can be written as JSON and read back."""

import dataclasses
import json
from abc import ABCMeta
from collections.abc import Callable, Iterator
from functools import cache
from threading import RLock
from typing import Annotated, Any, ClassVar, dataclass_transform, get_type_hints

import numpy as np
import pydantic

from .errors import InputError

_CONFIG = pydantic.ConfigDict(
    arbitrary_types_allowed=True, extra="forbid", allow_inf_nan=False
)
_DEFERRED_CONFIG = _CONFIG | pydantic.ConfigDict(defer_build=True)
"""Builds validators on first use: a command needs few, and building all is slow."""
_built_classes: set[type] = set()
_build_lock = RLock()


def _validate_floats(value: Any) -> np.ndarray:
    try:
        array = np.array(value, np.float64, order="C")
    except TypeError as error:
        raise ValueError("should be an array of numbers") from error
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError("should hold finite numbers")
    array.flags.writeable = False
    return array


Floats = Annotated[np.ndarray, pydantic.BeforeValidator(_validate_floats)]
"""A read-only array of finite float64 numbers."""


class Deferred[Value]:
    """A value that is computed on first access, and is saved and pickled as that value.

    `compute` must hold a copy of its inputs, because the user's arrays may change
    before it is called.
    """

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute, self.is_computed = compute, False

    @classmethod
    def from_value(cls, value: Value) -> Deferred[Value]:
        """Wrap a `value` that is already computed."""
        deferred = cls(lambda: value)
        deferred.is_computed = True
        return deferred

    @property
    def value(self) -> Value:
        value = self._compute()
        self._compute, self.is_computed = lambda: value, True
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred.from_value, (self.value,)


def make_deferred_validator(value_type: Any) -> pydantic.BeforeValidator:
    """Return a validator that accepts a `Deferred` or a value of `value_type`."""
    validate = pydantic.TypeAdapter(value_type, config=_CONFIG).validate_python
    return pydantic.BeforeValidator(
        lambda value: (
            value
            if isinstance(value, Deferred)
            else Deferred.from_value(validate(value))
        )
    )


class Axes:
    """Names an array field's axes. Axes of one name must agree within a record."""

    def __init__(self, *names: str) -> None:
        self.names = names


class _RecordMeta(ABCMeta):
    """Converts pydantic's validation errors to a one-sentence `InputError`."""

    def __call__(cls, *args: Any, **values: Any) -> Any:
        if args:
            raise TypeError(f"{cls.__name__} takes its parameters by name.")
        try:
            if cls in _built_classes:
                return super().__call__(**values)
            with _build_lock:  # two threads must not build validators at once
                record = super().__call__(**values)
            _built_classes.add(cls)
            return record
        except pydantic.ValidationError as error:
            raise InputError(_format_validation_error(cls, error)) from None


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record(metaclass=_RecordMeta):
    """Makes each subclass a frozen keyword-only dataclass that checks its fields.

    A subclass that is saved gives its name in the file as ``kind=``. That name and
    the field names are the file format: changing one needs a migration.
    """

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type[Record]]] = {}
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        pydantic.dataclasses.dataclass(
            cls, frozen=True, kw_only=True, config=_DEFERRED_CONFIG
        )
        if kind is not None:
            cls.kind = kind
            Record.kinds[kind] = cls

    def __post_init__(self) -> None:
        sizes: dict[str, int] = {}
        for name, axes, array in self.iter_arrays():
            if array.ndim != len(axes) or any(
                sizes.setdefault(axis, n) != n
                for axis, n in zip(axes, array.shape, strict=True)
            ):
                raise ValueError(f"{name} should be shaped ({', '.join(axes)})")

    def iter_arrays(self) -> Iterator[tuple[str, tuple[str, ...], np.ndarray]]:
        """Yield the name, axes and value of each field that declares `Axes`."""
        for name, axes in _get_declared_axes(type(self)).items():
            if (array := getattr(self, name)) is not None:
                yield name, axes, array


@cache
def _get_declared_axes(cls: type) -> dict[str, tuple[str, ...]]:
    return {
        name: annotation.names
        for name, hint in get_type_hints(cls, include_extras=True).items()
        for annotation in getattr(hint, "__metadata__", ())
        if isinstance(annotation, Axes)
    }


def _format_validation_error(cls: type, error: pydantic.ValidationError) -> str:
    details = error.errors()[0]
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not details["loc"]:
        return f"{cls.__name__}: {message}."
    name = details["loc"][0]
    if details["type"] == "unexpected_keyword_argument":
        return f"{cls.__name__} has no parameter '{name}'."
    if details["type"] == "missing":
        return f"{cls.__name__} needs '{name}'."
    return f"{cls.__name__}: {name} {message}, not {details['input']!r:.60}."


def to_json(value: Any) -> str:
    """Serialize records, arrays and built-in values to JSON."""
    return json.dumps(value, default=_encode_value, indent=1, allow_nan=False)


def from_json(text: str | bytes) -> Any:
    """Deserialize `text`. Only registered record kinds are built; no code is run."""
    return json.loads(text, object_hook=_decode_record)


def _encode_value(value: Any) -> Any:
    if isinstance(value, Record):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        return {"kind": value.kind, **fields}
    return value.value if isinstance(value, Deferred) else value.tolist()


def _decode_record(fields: dict[str, Any]) -> Any:
    if "kind" not in fields:
        return fields
    kind = str(fields.pop("kind"))
    if kind not in Record.kinds:
        raise InputError(f"'{kind}' is not a known method or step.")
    return Record.kinds[kind](**fields)
