"""The anatomical position of each lesion: its side, lobe and location class."""

from functools import partial

import numpy as np

from ...core.raster import Raster, Source, read_region
from ...core.regions import Region, expand_region, get_region_shape, to_relative
from ...metrics.components import Components
from ...model.lesion_evidence import ABNORMAL
from ...model.tissue_rule import CSF, GREY, WHITE
from ...spatial.morphology import Morphology, dilate_mask
from ..atlas import STRUCTURES
from ..atlas_fit import AtlasFit
from ..structures import look_up_structures

_LOCATIONS = ("deep", "juxtacortical", "periventricular")
"""A lesion takes the last of these that any of its voxels has."""
LOCATIONS = (*_LOCATIONS[::-1], "infratentorial")
_INFRATENTORIAL_STRUCTURES = ("Cerebellum", "Brainstem")
_VENTRICLE_MM, _CORTEX_MM = 3.0, 1.5
"""Maximum distances that count as contact; they bridge partial-volume voxels."""
_VENTRICLES = [s.label for s in STRUCTURES if s.name == "Lateral ventricle"]
_CORTEX = [s.label for s in STRUCTURES if s.name.endswith("lobe grey matter")]
_MIN_SIDE_FRACTION = 2 / 3
"""A lesion with a smaller fraction of its voxels on either side is bilateral."""
_CODES_PER_LOCATION = len(STRUCTURES) + 1


def locate_lesions(
    lesions: Components, labels: Source, fit: AtlasFit | None
) -> dict[str, list[str]]:
    """Return the side, lobe and location columns; empty strings where unknown."""
    if fit is None or not len(lesions):
        return {name: [""] * len(lesions) for name in ("side", "lobe", "location")}
    morphology = Morphology(np.array(lesions.grid.spacing), lesions.grid.shape)
    compute_region = partial(_compute_location_codes, labels, fit, morphology)
    codes = Raster(compute_region, morphology.shape, np.dtype(np.uint8), (1, 1, 1))
    counts = lesions.count_labels(codes, len(_LOCATIONS) * _CODES_PER_LOCATION)
    counts = counts.reshape(len(lesions), len(_LOCATIONS), _CODES_PER_LOCATION)
    structure_counts = counts.sum(axis=1)[:, 1:]

    names = np.array([s.name.removesuffix(" white matter") for s in STRUCTURES])
    lobes = np.unique(names)
    lobe = lobes[(structure_counts @ (names[:, None] == lobes)).argmax(axis=1)]
    left, right = (
        structure_counts @ [s.side == side for s in STRUCTURES]
        for side in ("left", "right")
    )
    min_side_voxels = _MIN_SIDE_FRACTION * lesions.voxels
    side = np.select(
        [left >= min_side_voxels, right >= min_side_voxels], ["left", "right"], "both"
    )
    location_indices = (counts.any(axis=2) * np.arange(len(_LOCATIONS))).max(axis=1)
    location = np.where(
        np.isin(lobe, _INFRATENTORIAL_STRUCTURES),
        "infratentorial",
        np.take(_LOCATIONS, location_indices),
    )
    return {
        "side": np.where(fit.sided & (lobe != "Brainstem"), side, "").tolist(),
        "lobe": [name.removesuffix(" lobe").lower() for name in lobe.tolist()],
        "location": location.tolist(),
    }


def _compute_location_codes(
    labels: Source, fit: AtlasFit, morphology: Morphology, region: Region
) -> np.ndarray:
    """Return each lesion voxel's structure + `_CODES_PER_LOCATION` * its location."""
    from scipy import ndimage

    out = np.zeros(get_region_shape(region), np.uint8)
    ventricle_ball, cortex_ball = (
        morphology.make_ball(_VENTRICLE_MM),
        morphology.make_ball(_CORTEX_MM),
    )
    for box in ndimage.find_objects(
        (read_region(labels, region) >= ABNORMAL).view(np.uint8)
    ):
        lesion_bounds = tuple(
            slice(r.start + b.start, r.start + b.stop)
            for r, b in zip(region, box, strict=True)
        )
        padded_bounds = expand_region(
            lesion_bounds, morphology.shape, max(ventricle_ball.shape) // 2, (1, 1, 1)
        )
        tissues = read_region(labels, padded_bounds)
        nearby = np.nonzero(dilate_mask(tissues >= ABNORMAL, ventricle_ball))
        indices = (nearby + np.c_[[s.start for s in padded_bounds]]).astype(np.float32)
        coordinates, tissue = fit.to_mni(indices), tissues[nearby].astype(int) - 1
        ventricle, cortex = np.zeros((2, *tissues.shape), bool)
        ventricle[nearby] = (tissue == CSF) & np.isin(
            look_up_structures(coordinates, CSF), _VENTRICLES
        )
        # A lesion's own rim looks like grey matter, so the atlas has to agree.
        cortex[nearby] = (tissue == GREY) & np.isin(
            look_up_structures(coordinates, GREY), _CORTEX
        )
        cortex[nearby] &= fit.get_priors_at_mni(coordinates)[GREY] > 0.5
        codes = (
            np.maximum(
                2 * dilate_mask(ventricle, ventricle_ball),
                dilate_mask(cortex, cortex_ball),
            )
            * _CODES_PER_LOCATION
        )
        codes[nearby] += look_up_structures(coordinates, WHITE)
        out[box] = codes[to_relative(lesion_bounds, padded_bounds)]
    return out
