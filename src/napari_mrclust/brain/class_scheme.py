"""What a model's classes mean: anonymous clusters, or brain tissues and lesions.

Packages above `brain` query a `ClassScheme` instead of testing `Model.names_tissues`.
"""

from dataclasses import dataclass
from typing import ClassVar

from ..core.image_names import get_contrast
from ..model.lesion_evidence import ABNORMAL, LESION_NAMES
from ..model.model import Model
from ..preprocess.scan import Scan
from .atlas_fit import AtlasFit


@dataclass(frozen=True)
class ClassScheme:
    """The interpretation of a model whose classes are anonymous clusters."""

    model: Model

    has_fixed_labels: ClassVar[bool] = False
    """Whether a label value denotes the same class in every result."""
    is_fitted_by_method: ClassVar[bool] = True
    """Whether `Model.method` and its parameters describe how the model was fitted."""
    can_undo_model_steps: ClassVar[bool] = True
    """Whether a viewer may undo steps that came with the model, not from an edit."""
    supports_supervoxels: ClassVar[bool] = True
    supports_lesions: ClassVar[bool] = False

    @property
    def title(self) -> str:
        """The name of the segmentation in a report."""
        return self.model.method.title

    @property
    def short_title(self) -> str:
        """The name of the segmentation in layer names and lists."""
        return self.model.method.get_short_title()

    @property
    def is_brain(self) -> bool:
        """Whether the labelled region is known to be a brain."""
        return self.model.mask == "brain"

    @property
    def channel_names(self) -> list[str]:
        """Channel names that do not depend on a subject's file names, if possible."""
        return list(self.model.channels)

    @property
    def lesion_labels(self) -> list[int]:
        """The labels of the model's lesion classes."""
        return []

    @property
    def surface_labels(self) -> list[int] | None:
        """The labels to render in 3D; None if the label map has to decide."""
        return None

    def get_class_name(self, label: int) -> str | None:
        """Return the name reserved for a new class with `label`, if there is one."""
        return None

    def get_component_labels(self, label: int) -> list[int]:
        """Return the labels that form one connected component with `label`."""
        return self.lesion_labels if label in self.lesion_labels else [label]

    def find_atlas_fit(self, scan: Scan) -> AtlasFit | None:
        """Return the registration that defines the structures of `scan`, if any."""
        return None


class TissueScheme(ClassScheme):
    """CSF (1), grey matter (2), white matter (3) and lesion classes (4 and above)."""

    has_fixed_labels = True
    is_fitted_by_method = False
    can_undo_model_steps = False
    supports_supervoxels = False
    supports_lesions = True
    title = "Brain tissues"
    short_title = "Tissues"
    is_brain = True

    @property
    def channel_names(self) -> list[str]:
        return [get_contrast(name) or name for name in self.model.channels]

    @property
    def lesion_labels(self) -> list[int]:
        return [label for label in self.model.labels.tolist() if label >= ABNORMAL]

    @property
    def surface_labels(self) -> list[int]:
        labels = self.model.labels.tolist()
        return self.lesion_labels or labels[1:] or labels  # CSF would hide the rest

    def get_class_name(self, label: int) -> str | None:
        return LESION_NAMES.get(label)

    def find_atlas_fit(self, scan: Scan) -> AtlasFit | None:
        return scan.find_estimate(AtlasFit)


class ImportedScheme(ClassScheme):
    """Classes that come from a label map or from strokes."""

    is_fitted_by_method = False
    supports_supervoxels = False
    title = "Outlined regions"
    short_title = "Outline"


def get_class_scheme(model: Model) -> ClassScheme:
    """Return the interpretation of the classes of `model`."""
    if model.has_imported_labels:
        return ImportedScheme(model)
    return TissueScheme(model) if model.names_tissues else ClassScheme(model)
