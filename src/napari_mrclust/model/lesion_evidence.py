"""Encode each voxel's lesion label and evidence in one drawing, and decode them."""

from functools import partial

import numpy as np

from ..core.raster import Raster, Source, as_raster, convert_source

ABNORMAL, ENHANCING, CORE = 4, 5, 6
LESION_NAMES = {ABNORMAL: "Abnormal", ENHANCING: "Enhancing", CORE: "Core"}
LESION_DRAWING = "lesions"
"""The key in `Scan.drawings` of 1000 times the label plus the evidence in percent."""


def encode_lesions(labels: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Combine `labels` and `evidence`, from 0 to 1, into values of the drawing."""
    percent = (evidence * 100).astype(np.uint16)
    return (labels * np.uint16(1000) + percent) * (percent > 0)


def threshold_lesions(drawing: np.ndarray, sensitivity: float) -> np.ndarray:
    """Return the labels where the evidence is at least 1 - `sensitivity`, else 0."""
    out, indices = np.zeros(drawing.shape, np.uint8), np.flatnonzero(drawing != 0)
    labels, percent = np.divmod(drawing.take(indices).astype(int), 1000)
    out.put(indices, labels * (percent >= 100 - round(100 * sensitivity)))
    return out


def make_lesion_map(drawing: Source, sensitivity: float) -> Raster:
    """Apply `threshold_lesions` lazily."""
    convert = partial(threshold_lesions, sensitivity=sensitivity)
    return as_raster(convert_source(as_raster(drawing), np.uint8, convert))


def make_evidence_map(drawing: Source) -> Raster:
    """Decode the evidence, from 0 to 1, lazily."""
    return as_raster(convert_source(as_raster(drawing), np.float32, _decode_evidence))


def _decode_evidence(drawing: np.ndarray) -> np.ndarray:
    return (drawing.astype(np.uint16) % 1000).astype(np.float32) / 100
