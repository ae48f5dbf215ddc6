"""The pole competition and the revolutionary crisis of the dialectical methods."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

import numpy as np

from ..core.jit import jit_sum
from .degrees import exp_negative, softmax
from .method import PoleEvent
from .rule import CenterRule
from .valleys import iter_fusions

GREY_LEVELS = 255.0
"""Scale from features to the 8-bit grey levels that the papers' formulas assume."""
_PADDING_COORDINATE = 1e9


class PoleRule(CenterRule, kind="poles"):
    """Nearest-pole classes, with the dialectical paper's memberships."""

    similarity: Literal["softmax", "canonical"] = "softmax"

    def compute_memberships(self, x: np.ndarray) -> np.ndarray:
        if self.similarity == "canonical":
            return super().compute_memberships(x)
        gain = np.float32(GREY_LEVELS / len(self.centers))
        return softmax(np.sqrt(self.compute_distances(x)) * gain)


@dataclass
class PoleSystem:
    """The current poles, and the history of all poles."""

    weights: np.ndarray
    names: list[int]
    forces: np.ndarray
    phase: int = 0
    history: list[PoleEvent] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    def compute_contradictions(self) -> np.ndarray:
        """Return the root mean square distance between each pair of poles."""
        return np.sqrt(((self.weights[:, None] - self.weights) ** 2).mean(axis=2))

    def record_event(self, row: int, fate: str) -> None:
        event = PoleEvent(
            phase=self.phase,
            pole=self.names[row],
            force=self.forces[row],
            fate=fate,
            center=self.weights[row].tolist(),
        )
        self.history.append(event)

    def remove_pole(self, row: int, fate: str) -> None:
        self.record_event(row, fate)
        self.weights = np.delete(self.weights, row, axis=0)
        self.forces = np.delete(self.forces, row)
        del self.names[row]

    def add_pole(self, weights: np.ndarray, fate: str) -> None:
        self.names.append(max([e.pole for e in self.history] + self.names) + 1)
        self.weights = np.vstack([self.weights, weights])
        self.forces = np.append(self.forces, 0.0)
        self.record_event(len(self) - 1, fate)

    def drop_weak(self, min_force: float, min_poles: int) -> None:
        while len(self) > min_poles and self.forces.min() < min_force:
            self.remove_pole(int(self.forces.argmin()), "dropped: too weak")

    def fuse_close(self, min_contradiction: float, min_poles: int) -> None:
        while len(self) > min_poles:
            contradictions = self.compute_contradictions() + np.diag(
                np.full(len(self), np.inf)
            )
            if contradictions.min() >= min_contradiction:
                return
            pair = np.unravel_index(contradictions.argmin(), contradictions.shape)
            self._fuse_poles(*sorted(map(int, pair), key=self.forces.__getitem__))

    def fuse_unseparated(
        self, x: np.ndarray, min_valley: float, max_loss: float, min_poles: int
    ) -> None:
        """Fuse poles that lie in one density mode of `x`, and move them to its mean."""
        names = list(self.names)
        merges = iter_fusions(x, self.weights, min_valley, max_loss)
        for large, small, mean in islice(merges, max(len(self) - min_poles, 0)):
            strong = self.names.index(names[large])
            self.weights[strong] = mean
            self._fuse_poles(self.names.index(names[small]), strong)

    def _fuse_poles(self, weak: int, strong: int) -> None:
        self.remove_pole(weak, f"fused with {self.names[strong]}")


@jit_sum
def run_competition(
    x: np.ndarray,
    sample_indices: np.ndarray,
    step: float,
    gain: float,
    poles: np.ndarray,
    wins: np.ndarray,
) -> float:
    """Move each sample's nearest pole towards it; return the mean squared error.

    Membership is the softmax of ``-gain * distance``, or the canonical one if
    `gain` is 0.
    """
    # Poles lie along the last axis, padded to whole SIMD vectors with distant ones.
    count, width = len(poles), -(-len(poles) // 8) * 8
    coordinates, squared = (
        np.full((len(x), width), _PADDING_COORDINATE),
        np.zeros(width),
    )
    for k in range(count):
        for f in range(len(x)):
            coordinates[f, k] = poles[k, f]
    error = 0.0
    for i in sample_indices:
        for f in range(len(x)):
            value = np.float64(x[f, i])
            for k in range(width):
                squared[k] = (squared[k] if f else 1e-30) + (
                    value - coordinates[f, k]
                ) ** 2
        winner, minimum = 0, squared[0]
        for k in range(1, count):
            winner, minimum = (
                k if squared[k] < minimum else winner,
                min(squared[k], minimum),
            )
        total, min_distance = np.float32(0), np.sqrt(np.float32(minimum))
        if gain == 0:
            for k in range(count):
                total += np.float32(minimum / squared[k])
        else:
            for k in range(width):
                margin = np.sqrt(np.float32(squared[k])) - min_distance
                total += exp_negative(np.float32(gain) * margin)
        for f in range(len(x)):
            coordinates[f, winner] += (
                step / (total * total) * (x[f, i] - coordinates[f, winner])
            )
        wins[winner] += 1
        error += minimum
    for k in range(count):
        for f in range(len(x)):
            poles[k, f] = coordinates[f, k]
    return error / len(sample_indices)
