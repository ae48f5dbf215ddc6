"""Lobes, nuclei, ventricles, cerebellum and brainstem, from the fitted atlas."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..core.raster import Raster, Source, get_chunk_shape, read_region
from ..core.regions import Region
from ..engine.tasks import run_tasks
from ..engine.tiles import list_tiles
from . import atlas
from .atlas import STRUCTURES, Structure

if TYPE_CHECKING:
    from .atlas_fit import AtlasFit


def list_structures(fit: AtlasFit) -> list[Structure]:
    """Return the structures of `fit`; if sides are unknown, each pair is one."""
    if fit.sided:
        return list(STRUCTURES)
    return [s._replace(side="") for s in STRUCTURES if s.side != "right"]


def make_structure_map(fit: AtlasFit, tissues: Source) -> Raster:
    """Return a lazy map of the structure of each voxel labelled 1 to 3."""
    compute_region = partial(_label_structures, fit, tissues)
    return Raster(
        compute_region,
        tuple(tissues.shape),
        np.dtype(np.uint8),
        get_chunk_shape(tissues),
    )


def count_structures(labels: Source) -> np.ndarray:
    """Return the voxel count of each structure in `labels`."""
    regions = list_tiles(tuple(labels.shape), get_chunk_shape(labels))
    return np.sum(
        run_tasks(partial(_count_in_region, labels), regions, "Measuring structures"),
        axis=0,
    )


def _look_up_at_voxels(
    fit: AtlasFit, indices: np.ndarray, tissue: np.ndarray
) -> np.ndarray:
    """Return the structure at (3, n) `indices`, given each `tissue` (0 to 2)."""
    structure_ids = look_up_structures(fit.to_mni(indices), tissue)
    if fit.sided:
        return structure_ids
    left_labels = [0, *(s.label - (s.side == "right") for s in STRUCTURES)]
    return np.array(left_labels, np.uint8).take(structure_ids)


def look_up_structures(coordinates: np.ndarray, tissue: np.ndarray | int) -> np.ndarray:
    """Return the sided structure of `tissue` at MNI `coordinates`."""
    table = atlas.load_structure_maps()
    cells = np.rint(coordinates - atlas.ORIGIN[:, None]).astype(np.intp)
    return table.take(np.ravel_multi_index((tissue, *cells), table.shape, mode="clip"))


def _label_structures(fit: AtlasFit, tissues: Source, region: Region) -> np.ndarray:
    labels = read_region(tissues, region)
    is_tissue = (labels >= 1) & (labels <= 3)
    corner = np.array([[s.start] for s in region], np.float32)
    indices = np.array(np.nonzero(is_tissue), np.float32) + corner
    out = np.zeros(labels.shape, np.uint8)
    out[is_tissue] = _look_up_at_voxels(
        fit, indices, labels[is_tissue].astype(np.intp) - 1
    )
    return out


def _count_in_region(labels: Source, region: Region) -> np.ndarray:
    structure_ids = read_region(labels, region)
    return np.bincount(structure_ids[structure_ids > 0], minlength=len(STRUCTURES) + 1)
