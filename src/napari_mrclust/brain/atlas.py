"""The ICBM152 atlas that ships with the package; ``tools/derive_atlas.py`` makes it.

Coordinates are MNI coordinates in mm, in (z, y, x) order.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..model.tissue_rule import CSF, GREY, PALE
from ..spatial.registration import ProbabilityMaps

ATLAS_PATH = Path(__file__).parent / "icbm152" / "atlas.npz"
ORIGIN = np.array([-74, -132, -96], np.float32)
SHAPE = (95, 115, 97)
"""The atlas's shape in 2 mm voxels."""
BRAIN_CENTER = np.array([8, -17, 0], np.float32)
BRAIN_RADII = np.array([76, 90, 73], np.float32)
"""Semi-axes in mm of an ellipsoid around the brain, centred on `BRAIN_CENTER`."""
LEVELS = {"coarse": (5.0, 4), "medium": (2.5, 2), "fine": (0.7, 2)}
"""The Gaussian sigma and voxel size of each level of the class priors, in mm."""

TISSUE = slice(GREY, PALE + 1)
INTRACRANIAL = slice(CSF, PALE + 1)
"""The classes of `Anatomy.priors`. The other four are air, bone, muscle and fat."""


class Structure(NamedTuple):
    label: int
    name: str
    side: str


_LOBES = ("Frontal lobe", "Parietal lobe", "Temporal lobe", "Occipital lobe")
_PAIRED = (
    *(f"{part} {t} matter" for t in ("grey", "white") for part in _LOBES),
    *("Thalamus", "Caudate", "Putamen", "Pallidum"),
    *("Cerebellum grey matter", "Cerebellum white matter", "Lateral ventricle"),
)
STRUCTURES = tuple(
    Structure(label, *row)
    for label, row in enumerate(
        [
            *((name, side) for name in _PAIRED for side in ("left", "right")),
            *(
                (name, "")
                for name in ("Third ventricle", "Fourth ventricle", "Brainstem")
            ),
        ],
        1,
    )
)


@cache
def load_class_priors(level: str) -> ProbabilityMaps:
    """Return the probability of each class at `level`, a key of `LEVELS`."""
    return ProbabilityMaps(_load_array(f"classes_{level}"), ORIGIN, LEVELS[level][1])


@cache
def load_structure_maps() -> np.ndarray:
    """Return (tissue, z, y, x) structure labels at 1 mm, for CSF, grey and white."""
    return _load_array("structures")


def _load_array(name: str) -> np.ndarray:
    with np.load(ATLAS_PATH) as arrays:
        return arrays[name]


@cache
def get_tissue_ml() -> float:
    """Return the volume of the atlas's grey and white matter."""
    maps = load_class_priors("coarse")
    return float(maps.values[..., TISSUE].sum()) / 255 * maps.mm**3 / 1000
