"""The contents of ``result.json``, which identifies a directory as a saved result."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import numpy as np
from annotated_types import Len

from ...core.provenance import SeriesReference
from ...core.records import Axes, Floats, Record, to_json
from ...core.volume import check_size
from ...edits.base import EditCall
from ...io.images import WRITE_SUFFIXES
from ...model.maps import MAP_SPECS
from ...model.step import Step
from ...preprocess.bias import Bias
from ...preprocess.scaling import Scaling
from ...preprocess.scan import Estimate
from ..editing import Mark
from ..history import History
from .revisions import compute_digest

RECORD_FILENAME = "result.json"
EDITS_FILENAME = "edits.npz"
MASK_NAMES = ("mask", "result_mask")
"""The stem of a saved brain mask, and its fallback if a user's file has the first."""
_STATE_FIELDS = (
    "shape affine orientation scaling bias estimates drawings edits mask_file"
)
_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdg"}


class RedoEntry(Record, kind="redo entry"):
    """An undone step.

    Attributes
    ----------
    call
        The edit that added it; None for a step that came with the workflow call.
    drawing
        The name of the saved drawing that only this step uses, if any.
    """

    step: Step
    call: EditCall | None
    drawing: str | None


class ResultRecord(Record, kind="result"):
    """The state of a saved result that is not in its model or maps.

    Attributes
    ----------
    files
        The relative path of every file or Zarr store that was written.
    folder
        The absolute path of the directory when it was saved.
    directory_id
        Identifies the directory across saves and moves; see `RevisionTracker`.
    state_digest
        See `compute_state_digest`. None before format 3.
    series
        The DICOM images of each channel that was read from DICOM.
    sources, channels, dtypes
        The input files, and the names and dtypes of the channels read from them.
    fingerprint, digest
        The checksums of the source images; see `SourceChecksums`.
    measured
        The name ("" if none) and path of each additional image in ``measures.csv``.
    labels_checksum
        The CRC-32 of the labels file, to detect edits made in another program.
    mask_file, priors
        Relative image paths without their suffix. With no `mask_file`, the mask
        is where the labels are not 0.
    drawings, edits
        The names of the steps' dense images, and of their run-length tables.
    redo
        The undone steps, in redo order. Their drawings are listed with the others.
    """

    suffix: str
    files: tuple[str, ...]
    folder: str
    directory_id: str
    state_digest: str | None = None
    sources: tuple[str, ...]
    channels: tuple[str, ...]
    dtypes: tuple[str, ...]
    fingerprint: int
    digest: str | None = None
    series: tuple[tuple[str, SeriesReference], ...] = ()
    measured: tuple[tuple[str, str], ...] = ()
    labels_checksum: int
    shape: Annotated[tuple[int, ...], Len(3, 3)]
    affine: Annotated[Floats, Axes("row", "row")]
    orientation: Annotated[Floats | None, Axes("axis", "part")]
    mask: str
    scaling: Scaling
    bias: Bias | None
    estimates: tuple[Estimate, ...] = ()
    mask_file: str | None = None
    priors: tuple[str, ...] = ()
    drawings: tuple[str, ...]
    edits: tuple[str, ...] = ()
    notes: tuple[str, ...]
    trace: tuple[str, ...]
    thresholds: tuple[float, ...]
    marks: tuple[Mark, ...]
    history: History
    redo: tuple[RedoEntry, ...] = ()
    subject: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_size("the result", self.shape, len(self.channels))
        if self.suffix not in WRITE_SUFFIXES:
            raise ValueError(
                f"suffix must be one of {WRITE_SUFFIXES}, got {self.suffix!r}"
            )
        if len(set(self.channels)) != len(self.channels) or not (
            len(self.dtypes) == len(self.channels) and set(self.dtypes) <= _DTYPES
        ):
            raise ValueError("channels must be unique, with one numeric dtype each")
        if self.affine.shape != (4, 4) or np.linalg.cond(self.affine) > 1e12:
            raise ValueError("affine must be an invertible 4 x 4 matrix")
        if (orientation := self.orientation) is not None and (
            orientation.shape != (3, 2)
            or set(orientation[:, 0]) != {0, 1, 2}
            or not set(orientation[:, 1]) <= {-1, 1}
        ):
            raise ValueError(
                "orientation must give each axis once, with a sign of -1 or 1"
            )
        image_paths = [*self.drawings, *self.priors, self.mask_file or ""]
        if any(
            "\0" in name or ".." in name or name.startswith("/") for name in image_paths
        ):
            raise ValueError(
                "drawings, priors and mask_file must be inside the directory"
            )
        measured = [path for _, path in self.measured]
        if "\0" in "".join([self.folder, *self.sources, *measured, *self.files]):
            raise ValueError("a path contains a null character")
        if any(mark.slice >= self.shape[mark.axis] for mark in self.marks):
            raise ValueError(f"marks has a slice outside the shape {self.shape}")

    def relocate_path(self, path: str, directory: Path) -> Path:
        """Return the location of `path` if it moved with the result to `directory`."""
        if Path(path).drive != Path(self.folder).drive:
            return Path(path)
        return directory / os.path.relpath(path, self.folder)

    @property
    def maps(self) -> list[str]:
        """The names of the written maps that cannot be derived from the labels."""
        return [
            name
            for name, spec in MAP_SPECS.items()
            if spec.needs_sources and name + self.suffix in self.files
        ]


def compute_state_digest(record: ResultRecord, directory: Path) -> str:
    """Hash every input of the label computation, except the source images.

    A mismatch is not proof of damage: a name may have been edited, or a later
    release may serialize more fields.
    """
    images = [*record.priors, *(f"drawings/{name}" for name in record.drawings)]
    images += filter(None, [record.mask_file])
    names = ["model.json", EDITS_FILENAME, *(name + record.suffix for name in images)]
    state = [getattr(record, name) for name in _STATE_FIELDS.split()]
    state.append(compute_digest(directory / name for name in names))
    return sha256(to_json(state).encode()).hexdigest()[:32]
