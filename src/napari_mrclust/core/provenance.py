"""Records of a channel's provenance: its DICOM series and its alignment."""

from typing import Annotated

import numpy as np

from .grid import Grid
from .records import Axes, Floats, Record


class SeriesReference(Record, kind="dicom series"):
    """Identifies one volume of a DICOM series, without naming the patient.

    Attributes
    ----------
    series_uid
        Its Series Instance UID.
    header_digest
        Of the patient ID, the study, frame of reference and instance UIDs, and the
        slice positions.
    voxel_digest
        CRC-32 of the voxels, since anonymisers may reuse every identifier.
    extended_tags
        Whether it was read with the tags that file formats 1 and 2 ignored: private
        b-values and components, the contrast agent and the real-world value mapping.
    """

    series_uid: str
    header_digest: str
    voxel_digest: int
    extended_tags: bool = True


class Motion(Record, kind="motion"):
    """One channel's rigid alignment.

    Attributes
    ----------
    onto
        The name of the fixed channel.
    matrix
        Maps a point in the fixed channel to the same anatomy in this one, in
        (x, y, z) mm. It is the identity for a channel that was not moved.
    mm, degrees
        The translation at the centre of the anatomy, and the rotation angle.
    confirmed
        Whether the channel's edges match those of the others after alignment.
    source_shape, source_affine
        The channel's grid before resampling, which identifies maps defined on it.
    """

    onto: str
    matrix: Annotated[Floats, Axes("row", "row")]
    mm: float = 0.0
    degrees: float = 0.0
    confirmed: bool = True
    source_shape: tuple[int, int, int] | None = None
    source_affine: Annotated[Floats, Axes("row", "row")] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.matrix.shape != (4, 4) or not 0.9 < np.linalg.det(self.matrix) < 1.1:
            raise ValueError("matrix must be a 4 x 4 rigid transform")

    @property
    def source_grid(self) -> Grid | None:
        """The channel's grid before resampling, if it was recorded."""
        if self.source_shape is None or self.source_affine is None:
            return None
        return Grid(self.source_shape, self.source_affine)

    @property
    def moved(self) -> bool:
        """Whether `matrix` differs from the identity."""
        return not np.array_equal(self.matrix, np.eye(4))
