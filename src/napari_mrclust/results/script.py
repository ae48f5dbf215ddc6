"""Generate the Python script that reproduces a result."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from ..algorithms.method import Method
from ..core.volume import Volume
from ..edits.base import Call
from ..io.loading import Origin
from .history import TissuesCall

if TYPE_CHECKING:
    from .result import Result

_BEFORE_ATLAS = (
    "# Version 0.1.0 made this result, without the atlas. Later ones give other labels."
)


class _Code(str):
    """Source code whose `repr` is not quoted."""

    def __repr__(self) -> str:
        return str(self)


class _ScriptWriter:
    """Formats calls. Names and paths pass through `repr`, so they stay literals."""

    def __init__(self, aligns: bool) -> None:
        self.aligns = aligns
        self.needs_viewer = False
        self.variables: list[str] = []

    def require_variable(self, name: str) -> _Code:
        self.variables.append(name)
        return _Code(self.variables[-1])

    def format_layer(self, name: str) -> _Code:
        self.needs_viewer = True
        return _Code(f"viewer.layers[{name!r}]")

    def format_argument(self, value: Any, name: str) -> Any:
        """Return `value` as a script shows it; an array becomes variable `name`."""
        if isinstance(value, Method):
            return _format_method(value)
        if isinstance(value, tuple):
            return [
                self.format_argument(each, f"{name}_{i}")
                for i, each in enumerate(value, 1)
            ]
        if not isinstance(value, Origin):
            return value
        if value.type == "file":
            return value.name
        return (
            self.format_layer(value.name)
            if value.type == "layer"
            else self.require_variable(name)
        )

    def format_volume(self, volume: Volume) -> list[str]:
        if any(m.onto != volume.names[0] for m in volume.motions.values()):
            self.require_variable("volume")
            return []
        needs_alignment = bool(volume.motions) and not self.aligns
        return (
            self.format_loading(volume)
            + ["volume = mr.align(volume)"] * needs_alignment
        )

    def format_loading(self, volume: Volume) -> list[str]:
        if volume.files and set(volume.names) <= set(volume.loaded_as):
            channels = [volume.loaded_as[name] for name in volume.names]
            grid = volume.base if volume.base not in ("", channels[0]) else None
            call = _format_call(
                "mr.load", *map(str, volume.files), channels=channels, grid=grid
            )
        elif volume.placement:
            call = _format_call(
                "mr.from_layers", *map(self.format_layer, volume.placement["layers"])
            )
        else:
            self.require_variable("volume")
            return []
        return [f"volume = {call}"]

    def format_recorded_call(self, owner: str, call: Call, prefix: str = "") -> _Code:
        values = {
            name: self.format_argument(value, prefix + name)
            for name, value in call.get_arguments().items()
        }
        positional = [values.pop(name, _Code(name)) for name in call.positional]
        return _format_call(f"{owner}.{call.function}", *positional, **values)


def generate_script(result: Result) -> str:
    """See `Result.script`."""
    writer = _ScriptWriter(bool(result.history.verb.align))
    lines = writer.format_volume(result.volume)
    calls = [writer.format_recorded_call("mr", result.history.verb)] + [
        writer.format_recorded_call("result", edit, f"step_{i}_")
        for i, edit in enumerate(result.history.edits, 1)
    ]
    if result.thresholds:
        calls.append(_format_call("result.subsegment", *result.thresholds))
    calls += [
        _format_call("result.mark", m.slice, m.status, m.note, axis=m.axis)
        for m in result.marks
    ]
    lines += [f"result = {call}" for call in calls]
    head = ["import napari_mrclust as mr", ""]
    if writer.needs_viewer:
        head = [
            "import napari",
            *head,
            "# Some inputs are layers: run this in napari's console.",
        ]
        head.append("viewer = napari.current_viewer()")
    if writer.variables:
        names = ", ".join(writer.variables)
        head.append(f"# These were not files, so define them first: {names}.")
    verb = result.history.verb
    in_brain = isinstance(verb, TissuesCall) or verb.mask == "brain"
    if in_brain and not result.segmentation.scan.estimates:  # as in format 1
        head.append(_BEFORE_ATLAS)
    return "\n".join([*head, *lines, ""])


def _format_method(method: Method) -> _Code:
    values = {field.name: getattr(method, field.name) for field in fields(method)}
    return _Code(
        _format_call(f"mr.{type(method).__name__}", **values).replace("\n", "\n    ")
    )


def _format_call(function: str, *args: Any, **options: Any) -> _Code:
    """Format a call without its None `options`, on several lines if it is long."""
    arguments = [repr(arg) for arg in args]
    arguments += [f"{k}={v!r}" for k, v in options.items() if v is not None]
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= 76 and "\n" not in line:
        return _Code(line)
    return _Code(
        f"{function}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    )
