"""The `Method` base class, its common parameter types, and the `Fit` it returns."""

from abc import abstractmethod
from dataclasses import field
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from annotated_types import Interval

from ..core.errors import InputError
from ..core.limits import MAX_CLASSES
from ..core.parameters import Help
from ..core.records import Record
from .points import Points
from .rule import Rule

ClassCount = Annotated[
    int, Interval(ge=2, le=MAX_CLASSES), Help("Number of classes.", label="Classes")
]
Restarts = Annotated[
    int,
    Interval(ge=1, le=1000),
    Help("Starts to try; the best is kept.", label="Restarts", advanced=True),
]
MaxIterations = Annotated[
    int,
    Interval(ge=1, le=100_000),
    Help("Most iterations of one fit.", label="Iterations", advanced=True),
]
Tolerance = Annotated[
    float,
    Interval(ge=0, le=1),
    Help(
        "Stop when no centre moves further than this share of the data's range.",
        label="Tolerance",
        advanced=True,
    ),
]


class PoleEvent(Record, kind="pole-event"):
    """The state of one pole at the end of one historical phase of ODC or ODM."""

    phase: int
    pole: int
    force: float
    fate: str
    center: tuple[float, ...]


class Fit(Record, kind="fit"):
    """The outcome of a method.

    Attributes
    ----------
    rule
        How to classify any voxel.
    labels
        The number of each class, where the user chose them. Otherwise classes
        are numbered by rising centre.
    names
        By row, for classes that have a meaning of their own.
    trace
        The objective after each iteration.
    poles
        The history of the dialectical methods.
    notes
        Sentences for the user, such as a warning that centres coincide.
    """

    rule: Rule
    labels: tuple[int, ...] | None = None
    names: dict[int, str] = field(default_factory=dict)
    trace: tuple[float, ...] = ()
    poles: tuple[PoleEvent, ...] = ()
    notes: tuple[str, ...] = ()


class Method(Record):
    """A clustering method and its parameters.

    Each field is ``Annotated`` with its bounds and `Help`. Validation, the dock's
    form, the command's options, the model file and the reference all read that.
    """

    title: ClassVar[str]
    rank: ClassVar[int] = 1000
    """Sort key in lists of methods."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    takes_priors: ClassVar[bool] = False

    @abstractmethod
    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        """Fit classes to the scaled `points`; all randomness comes from `rng`."""

    @classmethod
    def get_short_title(cls) -> str:
        """Return the abbreviation in parentheses in `title`, or all of it."""
        return cls.title.rpartition("(")[2].rstrip(")")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return the method with the parameter set `name`, such as ``"paper"``."""
        if name not in cls.presets:
            preset_names = ", ".join(cls.presets) or "none"
            raise InputError(
                f"{cls.__name__} has no preset '{name}'; it has {preset_names}."
            )
        return cls(**{**cls.presets[name], **changes})
