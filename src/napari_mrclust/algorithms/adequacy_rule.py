"""LAMDA's classes as a rule for any voxel."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from ..core.records import Axes, Floats
from .adequacy import (
    GAUSSIAN,
    Marginal,
    Norm,
    Operator,
    Sums,
    compute_adequacy,
    compute_cost,
    compute_terms,
    reduce_descriptors,
)
from .degrees import softmax
from .distances import argmin_over_classes, select_assigned
from .rule import Rule

LEARNED, PAINTED, NIC = 0, 1, 2
"""Class roles: learned without labels, painted, or the non-informative class."""
_BATCH_VALUES = 2**19
"""(class, voxel) arrays of this size stay in the processor's cache."""
_NIC_SIGMA = 0.25
_EXCLUSION_COST = np.float32(1e30)


class AdequacyRule(Rule, kind="adequacy"):
    """Each voxel goes to the class of greatest global adequacy.

    Attributes
    ----------
    low, span
        A descriptor is ``(feature - low) / span``.
    rho, sigma
        The prototype and the Gaussian's width, in descriptors.
    role
        `LEARNED`, `PAINTED` or `NIC`. Found classes compete only for the voxels that
        suit no painted class as well as they suit the non-informative one.
    reach
        See `compute_nic_terms`.
    sharpness
        Scales the energies, since binomial adequacies differ little among classes.
    """

    low: Annotated[Floats, Axes("feature")]
    span: Annotated[Floats, Axes("feature")]
    rho: Annotated[Floats, Axes("class", "feature")]
    sigma: Annotated[Floats, Axes("class", "feature")]
    role: Annotated[Floats, Axes("class")]
    marginal: Marginal
    norm: Norm
    exigency: Annotated[float, Interval(ge=0, le=1)]
    yager_lambda: Annotated[float, Interval(gt=0)]
    reach: Annotated[float, Interval(ge=0)]
    sharpness: Annotated[float, Interval(gt=0, le=1e6)] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.span.min(), self.sigma.min()) <= 0:
            raise ValueError("span and sigma should be positive")

    @property
    def operator(self) -> Operator:
        return Operator.from_names(
            self.marginal, self.norm, self.exigency, self.yager_lambda
        )

    def assign(self, x: np.ndarray) -> np.ndarray:
        return self._map_batches(
            x, lambda sums: argmin_over_classes(self._compute_costs(sums))
        )

    def compute_energies(self, x: np.ndarray) -> np.ndarray:
        def compute_relative_costs(sums: Sums) -> np.ndarray:
            costs = self._compute_costs(sums)
            costs -= costs.min(axis=0)
            return np.minimum(costs, 1e4) * np.float32(self.sharpness)

        return self._map_batches(x, compute_relative_costs)

    def compute_memberships(self, x: np.ndarray) -> np.ndarray:
        return softmax(self.compute_energies(x))

    def compute_typicalities(self, x: np.ndarray) -> np.ndarray:
        return self._map_batches(
            x, lambda sums: self._compute_degrees(sums[0][:-1], sums[1][:-1])
        )

    def compute_assigned_typicality(
        self, x: np.ndarray, index: np.ndarray
    ) -> np.ndarray:
        def compute_assigned_degrees(sums: Sums, rows: np.ndarray) -> np.ndarray:
            return self._compute_degrees(
                select_assigned(sums[0], rows), select_assigned(sums[1], rows)
            )

        return self._map_batches(x, compute_assigned_degrees, index)

    def find_unexplained(self, x: np.ndarray) -> np.ndarray:
        """Return a mask of the voxels whose best class is the non-informative one."""
        op, last = self.operator, len(self.rho)
        return self._map_batches(
            x, lambda sums: compute_cost(op, *sums).argmin(axis=0) == last
        )

    def _compute_degrees(self, t: np.ndarray, s: np.ndarray) -> np.ndarray:
        return compute_adequacy(self.operator, t, s).clip(0, 1)

    def _compute_costs(self, sums: Sums) -> np.ndarray:
        all_costs = compute_cost(self.operator, *sums)
        costs, is_painted, is_learned = (
            all_costs[:-1],
            self.role == PAINTED,
            self.role == LEARNED,
        )
        if is_painted.any() and is_learned.any():
            costs[is_learned] += _EXCLUSION_COST * (
                costs[is_painted].min(axis=0) <= all_costs[-1]
            )
        if costs.dtype != np.float32:
            costs -= costs.min(axis=0)  # so that float32 keeps the winner apart
        return costs.astype(np.float32, copy=False)

    def _map_batches(
        self, x: np.ndarray, function: Callable[..., np.ndarray], *arrays: np.ndarray
    ) -> np.ndarray:
        """Concatenate ``function(sums, *arrays)`` over voxel batches of `x`.

        The last row of each sum is the non-informative class (NIC).
        """
        op = self.operator
        nic = compute_nic_terms(op, len(x), self.reach)[:, None]
        marginal_terms = np.where(
            self.role[:, None] == NIC, nic, compute_terms(op, self.rho, self.sigma)
        )
        marginal_terms = np.concatenate([marginal_terms, nic], axis=1)
        batch_size = max(_BATCH_VALUES // marginal_terms.shape[1], 2048)
        outputs = []
        for start in range(0, max(x.shape[1], 1), batch_size):
            batch = slice(start, start + batch_size)
            values = scale_descriptors(op, x[:, batch], self.low, self.span)
            outputs.append(
                function(
                    reduce_descriptors(op, values, marginal_terms),
                    *(a[batch] for a in arrays),
                )
            )
        return np.concatenate(outputs, axis=-1)


def scale_descriptors(op: Operator, x: np.ndarray, low: Any, span: Any) -> np.ndarray:
    """Scale features to LAMDA descriptors, clipped to 0..1 for the binomial forms."""
    out = x - low.astype(np.float32)[:, None]
    out *= (1 / span).astype(np.float32)[:, None]
    return out.clip(*((-1e4, 1e4) if op.marginal == GAUSSIAN else (0, 1)), out=out)


def compute_nic_terms(
    op: Operator, feature_count: int, sigma_count: float
) -> np.ndarray:
    """Return the terms of the non-informative class, whose prototype is 0.5.

    The binomial gives every value the same adequacy. So does the Gaussian if
    `sigma_count` is nonzero: that of a value `sigma_count` sigmas from its class.
    """
    table = compute_terms(op, np.full(feature_count, 0.5), _NIC_SIGMA)
    if op.marginal == GAUSSIAN and sigma_count:
        table[1], table[4] = -0.5 * sigma_count**2, 0
    return table
