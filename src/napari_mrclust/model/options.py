"""The options of `cluster` and `segment_tissues`, each declared once.

Validation, command options, dock forms, batch settings, history and scripts are
generated from these fields. Images, such as `mask`, are inputs and not options.
``mrclust --help`` imports this module, so it must not import dask, numba or Qt.
"""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Real
from typing import Annotated, Literal, Self

import numpy as np
from annotated_types import Interval
from pydantic import BeforeValidator

from ..core.errors import InputError
from ..core.limits import MAX_SUPERVOXELS
from ..core.parameters import Help
from ..core.records import Record

DEFAULT_SENSITIVITY = 0.5
"""Marks the voxels whose lesion evidence, from 0 to 1, is at least one half."""


def _convert_flag(value: object) -> object:
    """Convert 0, 1 and NumPy's booleans to `bool`, which a `Literal` requires."""
    return bool(value) if np.isscalar(value) and value in (0, 1) else value


Align = Literal[True, False, "auto", "detect"]
Seed = Annotated[int, Interval(ge=0, lt=2**63)]
Smoothing = Annotated[float, Interval(ge=0, le=100)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
_FLAG = BeforeValidator(_convert_flag)
_SEED_HELP = "The same seed gives the same labels."


class Options(Record):
    """Keyword arguments of a workflow, ``Annotated`` with their bounds and `Help`."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, object]) -> Self:
        """Validate `arguments`, in which None selects a field's default."""
        try:
            return cls(**{k: v for k, v in arguments.items() if v is not None})
        except InputError as error:  # the user called a function, not this class
            raise InputError(str(error).removeprefix(f"{cls.__name__}: ")) from None

    @classmethod
    def get_names(cls) -> list[str]:
        """Return the option names in declaration order."""
        return [field.name for field in fields(cls)]


class ClusterOptions(Options):
    """The options of `cluster`, which `compare`, `sweep` and `batch` also take."""

    scaling: Annotated[
        Literal["channel", "shared"],
        Help("Put each channel on its own scale, or share one in input units."),
    ] = "channel"
    align: Annotated[
        Align,
        _FLAG,
        Help(
            "Move the channels rigidly onto the first. By default: in a brain mask; "
            "else for confirmed motion of over a voxel, in a batch or between grids."
        ),
    ] = "auto"
    block: Annotated[
        tuple[int, ...] | None,
        Help("Voxels per object along z, y and x, such as 1,2,2.", in_form=False),
    ] = None
    bias_correction: Annotated[
        bool, Help("Estimate the bias field and divide it out.", "Correct bias field")
    ] = False
    smoothing: Annotated[
        Smoothing, Help("The weight of a voxel's neighbours; 1 is usual.")
    ] = 0.0
    supervoxels: Annotated[
        int | None,
        Interval(ge=0, le=MAX_SUPERVOXELS),
        Help("Cluster about so many supervoxels, in place of voxels; 0 for none."),
    ] = None
    seed: Annotated[Seed, Help(_SEED_HELP)] = 0


class TissueOptions(Options):
    """The options of `segment_tissues`, which `batch` also takes."""

    pathology: Annotated[
        bool,
        Help("Also mark lesions and tumours, for review.", "Mark abnormal regions"),
    ] = False
    sensitivity: Annotated[
        Fraction,
        Help("With pathology: from 0 to 1; higher marks more.", in_form=False),
    ] = DEFAULT_SENSITIVITY
    align: Annotated[
        Align,
        _FLAG,
        Help("Move each channel rigidly onto the first.", "Align the channels"),
    ] = True
    atlas: Annotated[
        Literal[True, False, "auto"],
        _FLAG,
        Help(
            "Require the atlas to fit, or use it only to find the brain. By default "
            "it is used where it fits."
        ),
    ] = "auto"
    seed: Annotated[Seed, Help(_SEED_HELP, in_form=False)] = 0


def check_sensitivity(value: object) -> float:
    """Return `value` as a float; unlike a record, reject booleans and strings."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) <= 1
    ):
        raise InputError(f"sensitivity should be a number from 0 to 1, not {value!r}.")
    return float(value)
