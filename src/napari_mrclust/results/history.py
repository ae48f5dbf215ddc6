"""The calls that created a result: a workflow, then the user's edits in order."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_type_hints

from ..algorithms.method import Method
from ..core.records import Record
from ..edits.base import Call, EditCall
from ..io.loading import Origin
from ..model.options import ClusterOptions, Options, TissueOptions
from ..preprocess.pipeline import MASK_NAMES


class WorkflowCall(Call):
    """A call that creates a result from a volume.

    A subclass that names its ``options=`` record gets a field for each option. These
    are None where the option was not passed, as in files that predate it.
    """

    options_type: ClassVar[type[Options]] = Options
    has_align_parameter: ClassVar[bool] = True

    mask: str | Origin | None = None
    align: bool | Literal["auto", "detect"] = False
    mask_labels: tuple[int | str, ...] | None = None

    def __init_subclass__(cls, kind: str, options: type[Options] = Options) -> None:
        cls.options_type, hints = options, get_type_hints(options)
        annotations = dict(cls.__annotations__)
        for name in options.get_names():
            if not hasattr(cls, name):
                annotations[name] = hints[name] | None
                setattr(cls, name, None)
        cls.__annotations__ = annotations
        super().__init_subclass__(kind)

    @classmethod
    def from_options(cls, options: Options, **arguments: Any) -> Self:
        """Record `options` and `arguments`; the latter take precedence."""
        values = {name: getattr(options, name) for name in options.get_names()}
        return cls(**values | arguments)

    def get_arguments(self) -> dict[str, Any]:
        arguments = super().get_arguments()
        if not self.has_align_parameter:
            del arguments["align"]
        return arguments

    @property
    def options(self) -> Options:
        """The recorded options, with defaults for those that were not passed."""
        names = self.options_type.get_names()
        return self.options_type.from_arguments({n: getattr(self, n) for n in names})


class ClusterCall(WorkflowCall, kind="call cluster", options=ClusterOptions):
    positional = ("volume", "method")

    method: Method
    slices: tuple[int, int] | None = None
    axis: int | None = None
    strokes: Origin | None = None
    reference_region: Origin | None = None
    priors: tuple[Origin, ...] | None = None


class TissuesCall(WorkflowCall, kind="call segment_tissues", options=TissueOptions):
    positional = ("volume",)

    lesion_mask: Origin | None = None
    contrasts: tuple[str, ...] | None = None


class ApplyCall(WorkflowCall, kind="call apply"):
    positional = ("model", "volume")

    model: Origin
    supervoxels: int | None = None
    adapt: bool = True
    quantitative: tuple[str, ...] | None = None
    reference_region: Origin | None = None
    priors: tuple[Origin, ...] | None = None


class ImportLabelsCall(WorkflowCall, kind="call import_labels"):
    positional = ("volume", "labels")
    has_align_parameter = False

    labels: Origin


class StrokesCall(WorkflowCall, kind="call segment_from_strokes"):
    positional = ("volume", "strokes")
    has_align_parameter = False

    strokes: Origin
    background_label: int = 2


class UndoCall(Call, kind="call undo"):
    """Removes a step that came with the workflow, such as one of a saved model."""


class History(Record, kind="history"):
    """The calls that created a result, without the edits that were undone."""

    verb: WorkflowCall
    edits: tuple[EditCall | UndoCall, ...] = ()

    def append_call(self, edit: EditCall | UndoCall) -> History:
        """Return a copy with `edit` appended."""
        return History(verb=self.verb, edits=(*self.edits, edit))

    def record_undo(self) -> History:
        """Return the history after the model's last step was removed."""
        if self.edits and isinstance(self.edits[-1], EditCall):
            return History(verb=self.verb, edits=self.edits[:-1])
        return self.append_call(UndoCall())

    def iter_input_files(self) -> Iterator[Path]:
        """Yield the paths of the model, mask, strokes and other input maps."""
        for call in (self.verb, *self.edits):
            for name, value in call.get_arguments().items():
                for item in value if isinstance(value, tuple) else (value,):
                    if isinstance(item, Origin) and item.type == "file":
                        path = Path(item.name)
                        is_directory = name == "model" and path.is_dir()
                        yield path / "model.json" if is_directory else path


def get_origin(image: Any) -> Origin | None:
    """Return the `Origin` of `image`, or None if it is None."""
    return None if image is None else Origin.from_source(image)


def get_mask_argument(mask: Any) -> str | Origin | None:
    """Return `mask` as a call records it: a built-in name, or its `Origin`."""
    return mask if isinstance(mask, str) and mask in MASK_NAMES else get_origin(mask)
