"""The rule that tells pure tissues apart."""

from abc import abstractmethod
from typing import Annotated

import numpy as np
from annotated_types import Interval

from ..algorithms.degrees import softmax
from ..algorithms.distances import compute_squared_distances
from ..algorithms.rule import CenterRule, Rule
from ..core.raster import Raster, Source
from ..core.records import Axes, Floats
from ..preprocess.scan import Estimate, Quality, Scan

CSF, GREY, WHITE, PALE = range(4)

_TEMPERATURE = 8.0
"""Divides squared distances, in units of noise, to give energies. Border voxels are
mixtures, so their class is less certain than noise alone implies.
"""
_PRIOR_WEIGHT_SCALE, _MAX_PRIOR_WEIGHT = 8.0, 0.35
"""The weight of the log priors times the squared contrast-to-noise ratio, and the
largest weight."""
_PRIOR_FLOOR = 0.005
"""The probability added to each prior, which bounds its logarithm."""
_PALE_ODDS = 3.0
"""Above 1, since the average of many thalami is smaller than each one."""
_MIN_NON_BRAIN_PRIOR, _NON_BRAIN_ENERGY = 0.02, 1.6
"""Where bone, vessels or dura have at least this prior, they explain any value, at
this energy for each feature, less their log odds. They are counted as CSF."""
_MIN_CONTRAST_TO_NOISE = 2.5
"""The contrast-to-noise ratio below which a quality warning is given."""


class Anatomy(Estimate):
    """An estimate that gives tissue priors at each voxel of a scan."""

    @property
    @abstractmethod
    def trust(self) -> float:
        """How far its priors should count, from 0 to 1: less if it fits less well."""

    @abstractmethod
    def priors(self, indices: np.ndarray) -> np.ndarray:
        """(4, n) probabilities at (3, n) voxel indices; the rest is not brain.

        They are of CSF, grey matter, white matter, and the pale parts of the deep
        nuclei, which are grey matter that looks white.
        """

    def label_structures(self, tissue_labels: Source) -> Raster:
        """Return the lazy map of each voxel's structure, given its tissue label."""
        raise NotImplementedError


def find_anatomy(rule: Rule, scan: Scan) -> Anatomy | None:
    """Return the `Anatomy` of `scan` if `rule` uses atlas priors, else None."""
    uses_atlas = isinstance(rule, TissueRule) and rule.atlas
    return scan.find_estimate(Anatomy) if uses_atlas else None  # type: ignore[type-abstract]


def find_pale_voxels(priors: np.ndarray) -> np.ndarray:
    """Return the indices of voxels where apparent white matter is a deep nucleus."""
    return np.flatnonzero(priors[PALE] * _PALE_ODDS > priors[WHITE] + _PRIOR_FLOOR)


class TissueRule(CenterRule, kind="tissues"):
    """The nearest pure tissue, measured in units of the noise.

    A border then lies where a voxel is half one tissue and half the other.

    Attributes
    ----------
    fade
        The share of a voxel of each class that may be bone, which gives no signal.
    atlas
        Whether an atlas's priors count, on a scan that has them.
    patchiness
        0 if neighbours have none of their noise in common; 1 if they have much, as
        when a tissue varies from place to place.
    """

    fade: Annotated[Floats, Axes("class")]
    atlas: bool = False
    patchiness: Annotated[float, Interval(ge=0, le=1)] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.atlas and len(self.centers) != 3:
            raise ValueError("an atlas knows three tissues")
        if self.whiten is None:
            raise ValueError("it needs the noise of its channels")

    def compute_distances(self, x: np.ndarray) -> np.ndarray:
        assert self.whiten is not None
        out = compute_squared_distances(x, self.centers, self.whiten)
        for k in np.flatnonzero(self.fade):
            whitened_center = self.whiten[k] @ self.centers[k]
            length = max(float(whitened_center @ whitened_center), 1e-12)
            gains = (whitened_center @ self.whiten[k] / length).astype(np.float32)
            signal_loss = 1 - sum(
                gain * row for gain, row in zip(gains, x, strict=True)
            )
            allowed = np.clip(signal_loss, 0, float(self.fade[k]))
            out[k] -= length * allowed * (2 * signal_loss - allowed)
            np.maximum(out[k], 0, out=out[k])
        return out

    def compute_energies(self, x: np.ndarray) -> np.ndarray:
        out = self.compute_distances(x)
        out *= np.float32(1 / _TEMPERATURE)
        return out

    @property
    def prior_weight(self) -> float:
        """The clearer the scan, the less the atlas counts.

        So it settles what noise leaves open, and does not move a border that shows.
        Noise that differs from voxel to voxel is better left to smoothing.
        """
        return self.patchiness * min(
            _PRIOR_WEIGHT_SCALE / self.separation**2, _MAX_PRIOR_WEIGHT
        )

    def compute_atlas_energies(
        self, x: np.ndarray, priors: np.ndarray, weight: float
    ) -> np.ndarray:
        """Return the `energies` of `x` minus `weight` times the log of the atlas
        `priors`.
        """
        out = self.compute_energies(x)
        outside = np.maximum(1 - priors.sum(axis=0), np.float32(0))
        edge_indices = np.flatnonzero(outside > _MIN_NON_BRAIN_PRIOR)
        odds = outside[edge_indices] / (
            np.float32(1 + _PRIOR_FLOOR) - outside[edge_indices]
        )
        non_brain_energy = self._compute_mixture_gain(
            out.take(edge_indices, axis=1)
        ) - np.log(odds)
        non_brain_energy += np.float32(_NON_BRAIN_ENERGY * len(x))
        expected = priors[:PALE] + np.float32(_PRIOR_FLOOR)
        expected[CSF] += outside
        expected[WHITE] += priors[PALE]
        out -= np.float32(weight) * np.log(expected)
        out[CSF, edge_indices] = np.minimum(out[CSF, edge_indices], non_brain_energy)
        return out

    def _compute_mixture_gain(self, energies: np.ndarray) -> np.ndarray:
        """Return the part of the minimum energy that a two-tissue mixture explains."""
        center_energies = self.compute_energies(
            np.ascontiguousarray(self.centers.T, np.float32)
        )
        pure = energies.min(axis=0)
        mixed = pure.copy()
        for a, b in ((CSF, GREY), (GREY, WHITE), (CSF, WHITE)):
            length = max(center_energies[a, b], np.float32(1e-12))
            projection = (energies[a] - energies[b] + length) / 2
            fraction = (projection / length).clip(0, 1)
            mixed = np.minimum(
                mixed, energies[a] - fraction * (2 * projection - fraction * length)
            )
        return pure - mixed.clip(min=0)

    def quality(self) -> Quality:
        """Return the contrast-to-noise ratio, with a warning if it is low."""
        concern = (
            f"Two of the tissues are only {self.separation:.1f} times the noise apart, "
            "so their border is uncertain; a T1 with good contrast tells them best."
        )
        concerns = (concern,) if self.separation < _MIN_CONTRAST_TO_NOISE else ()
        return Quality({"contrast to noise": self.separation}, concerns)

    def compute_memberships(self, x: np.ndarray) -> np.ndarray:
        return softmax(self.compute_energies(x))

    @property
    def separation(self) -> float:
        """The contrast-to-noise ratio of the two tissues that are most alike."""
        squared = self.compute_distances(
            np.ascontiguousarray(self.centers.T, np.float32)
        )
        return max(
            float(np.sqrt(squared[np.triu_indices(len(squared), 1)].min())), 1e-6
        )
