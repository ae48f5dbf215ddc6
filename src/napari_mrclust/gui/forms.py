"""magicgui forms that are generated from parameter declarations."""

from collections.abc import Mapping
from typing import Any

from magicgui import widgets
from psygnal import Signal

from ..algorithms import methods
from ..algorithms.method import Method
from ..core.parameters import Parameter, parameters
from ..core.records import Record
from .controls import Dropdown

_SPIN_BOX_STEP = 0.01
"""Arrow step of a float whose default is in (0, 1); others use ten times it."""
_MAX_SPIN_BOX_VALUE = 2**31 - 1
"""Largest value that Qt's integer spin box can hold."""


class Form(widgets.Container):
    """Labelled controls, created from `Parameter` items or given as widgets.

    A control is an attribute under its name, as in ``form.seed.value``.
    """

    def __init__(self, *items: Any, **options: Any) -> None:
        controls = [create_control(p) if isinstance(p, Parameter) else p for p in items]
        super().__init__(**options)
        self._optional_names = {
            p.name for p in items if isinstance(p, Parameter) and p.default is None
        }
        self.extend(controls)
        self.margins = (0, 0, 0, 0)
        self.native.layout().setSpacing(4)

    def get_values(self) -> dict[str, Any]:
        """Return the values of the named controls, including those of nested forms."""
        values: dict[str, Any] = {}
        for control in self:
            if isinstance(control, Form):
                values |= control.get_values()
            elif control.name in self._optional_names:
                values[control.name] = control.value or None
            elif control.name:
                values[control.name] = control.value
        return values

    def set_values(self, values: Mapping[str, Any]) -> None:
        """Set the controls named in `values`; clamp numbers and skip bad choices."""
        for control in self:
            if control.name not in values:
                continue
            value = 0 if values[control.name] is None else values[control.name]
            if isinstance(control, widgets.LineEdit):
                control.value = str(value)
            elif isinstance(control, widgets.bases.RangedWidget):
                control.value = min(max(value, control.min), control.max)
            elif value in getattr(control, "choices", [value]):
                control.value = value


def create_form_row(label: str, *controls: Any) -> Form:
    """Create one form row that holds several `controls`."""
    tooltip = controls[0].tooltip
    return Form(
        *controls, label=label, tooltip=tooltip, layout="horizontal", labels=False
    )


def get_form_parameters(record: type[Record]) -> list[Parameter]:
    """Return the fields of `record` for which a form generates controls."""
    return [p for p in parameters(record) if p.help.in_form]


def create_control(parameter: Parameter) -> Any:
    """Create the magicgui widget for `parameter`, limited to its bounds."""
    # A spin box cannot be empty, so 0 stands for an optional parameter's None.
    default = 0 if parameter.default is None else parameter.default
    options: dict[str, Any] = {
        "name": parameter.name,
        "label": parameter.label,
        "value": default,
        "tooltip": parameter.help.text,
    }
    if parameter.type is bool and isinstance(default, str):
        return Dropdown([(default, default), ("yes", True), ("no", False)], **options)
    if parameter.type is str:
        return Dropdown(
            [(c.replace("_", " "), c) for c in parameter.choices], **options
        )
    if parameter.type is bool:
        return widgets.CheckBox(**options)
    if parameter.type is float and not (default == 0 or 0.001 <= default < 1e6):
        # A spin box would round the default; the record parses and validates the text.
        options["value"] = f"{default:g}"
        return widgets.LineEdit(**options)
    step = 1 if parameter.type is int else 1e-5 if 0 < default < 0.01 else 1e-3
    bounds: Any = parameter.bounds
    minimum = bounds.ge if bounds.gt is None else bounds.gt + step
    maximum = bounds.le if bounds.lt is None else bounds.lt - step
    if parameter.default is None and minimum is not None:
        minimum = min(minimum, 0)
    options |= {
        "min": -(10**9) if minimum is None else minimum,
        "max": 10**9 if maximum is None else min(maximum, _MAX_SPIN_BOX_VALUE),
    }
    control: Any
    if parameter.type is int:
        control = widgets.SpinBox(**options)
    else:
        control = widgets.FloatSpinBox(**options, step=step)
        control.native.setSingleStep(
            _SPIN_BOX_STEP if 0 < default < 1 else 10 * _SPIN_BOX_STEP
        )
    # Otherwise typing 13 would start a live run with 1 first.
    control.native.setKeyboardTracking(False)
    return control


class MethodForm:
    """A method drop-down list, with controls generated from the selected method.

    `main` holds the list and the main parameters, and `advanced` the others.
    """

    changed = Signal()

    def __init__(self, initial_kind: str = "kmeans") -> None:
        choices = [(cls.title, kind) for kind, cls in methods().items()]
        self.dropdown = Dropdown(choices, "", label="Method", value=initial_kind)
        self.preset = Dropdown([], "A named set of parameters.", label="Settings")
        self.main, self.advanced = Form(self.dropdown, self.preset), Form()
        self.controls: dict[str, Any] = {}
        self._values_by_method: dict[str, dict[str, Any]] = {}
        self._kind = initial_kind
        self._build_controls()
        self.dropdown.changed.connect(self._switch_method)
        self.preset.changed.connect(self._apply_preset)

    @property
    def value(self) -> Method:
        """The configured method; invalid values raise `InputError`."""
        return methods()[self._kind](**self._get_values())

    @value.setter
    def value(self, method: Method) -> None:
        with self.changed.blocked():
            self.dropdown.value = method.kind
        self._set_values({name: getattr(method, name) for name in self.controls})

    def _get_values(self) -> dict[str, Any]:
        return self.main.get_values() | self.advanced.get_values()

    def _set_values(self, values: dict[str, Any]) -> None:
        with self.changed.blocked():
            self.main.set_values(values)
            self.advanced.set_values(values)

    def _switch_method(self, kind: str) -> None:
        values = self._values_by_method[self._kind] = self._get_values()
        self._kind = kind
        self._build_controls()
        shared_values = {k: v for k, v in values.items() if k == "n_clusters"}
        self._set_values(self._values_by_method.get(kind, {}) | shared_values)
        self.changed.emit()

    def _apply_preset(self, name: str) -> None:
        cls = methods()[self._kind]
        self.value = cls.preset(name) if name else cls()
        self.changed.emit()

    def _build_controls(self) -> None:
        cls = methods()[self._kind]
        self.dropdown.tooltip = (cls.__doc__ or "").splitlines()[0]
        presets = [("Defaults", ""), *((n.capitalize(), n) for n in cls.presets)]
        self.preset.set_choices(presets, "")
        self.preset.visible = bool(cls.presets)
        del self.main[2:], self.advanced[:]
        self.controls = {}
        for parameter in parameters(cls):
            control = self.controls[parameter.name] = create_control(parameter)
            control.changed.connect(lambda: self.changed.emit())
            (self.advanced if parameter.help.advanced else self.main).append(control)
