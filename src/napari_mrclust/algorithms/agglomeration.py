"""Agglomerative clustering with median or centroid linkage."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from ..core.jit import jit, jit_sum
from ..core.parameters import Help
from ..core.progress import check_cancelled
from .objects import estimate_principal_axis

_SEARCHES_PER_CHECKPOINT = 128

Average = Annotated[
    Literal["plain", "weighted"],
    Help(
        "Two clusters merge at their midpoint, or at their mean weighted by size.",
        advanced=True,
    ),
]


@dataclass(frozen=True, eq=False)
class Dendrogram:
    """The n - 1 merges of n objects, in order. A *cut* is a number of merges.

    Attributes
    ----------
    pairs
        (merge, 2): one object from each cluster. The first goes on to name both.
    sizes
        (merge, 2): the objects in each.
    heights
        The distance between them. With several features it can fall as well as rise.
    """

    pairs: np.ndarray
    sizes: np.ndarray
    heights: np.ndarray

    def find_cut_below(self, height: float) -> int:
        """Return the number of merges before the first one at or above `height`."""
        return int(np.append(self.heights >= height, True).argmax())

    def count_clusters(self, min_size: float) -> np.ndarray:
        """Count the clusters of at least `min_size` objects at every cut."""
        change = (self.sizes.sum(axis=1) >= min_size) - (self.sizes >= min_size).sum(1)
        return np.cumsum([(len(self.pairs) + 1) * (min_size <= 1), *change.tolist()])

    def assign_clusters(self, cut: int) -> np.ndarray:
        """Return each object's cluster index after `cut` merges."""
        parents = np.arange(len(self.pairs) + 1)
        parents[self.pairs[:cut, 1]] = self.pairs[:cut, 0]
        while not np.array_equal(grandparents := parents[parents], parents):
            parents = grandparents
        return np.unique(parents, return_inverse=True)[1]

    def compute_centers(self, x: np.ndarray, cut: int, min_size: float) -> np.ndarray:
        """Return the means of clusters of at least `min_size`, or the two largest."""
        assignments = self.assign_clusters(cut)
        sizes = np.bincount(assignments)
        is_retained = sizes >= np.minimum(min_size, np.sort(sizes)[-2])
        if is_retained.sum() > max((sizes >= min_size).sum(), 2):
            is_retained[np.argsort(-sizes, kind="stable")[2:]] = False
        return np.array([np.bincount(assignments, row) / sizes for row in x]).T[
            is_retained
        ]


def build_dendrogram(x: np.ndarray, weighted: bool = False) -> Dendrogram:
    """Median linkage of (feature, object) data, or centroid linkage if `weighted`.

    Of equally close pairs, the one that lies first along the data's main axis
    merges first. Memory is linear in the objects.
    """
    keys = np.einsum("f,fn", estimate_principal_axis(x), x.astype(np.float64))
    order = np.argsort(keys, kind="stable")
    n = len(order)
    centers, keys = x.T[order].astype(np.float64, order="C"), keys[order]
    links = np.array([np.arange(n) - 1, [*range(1, n), -1]])
    state = np.repeat([[0], [-1], [0], [1]], n, axis=1)
    leaf_count = 1 << (n - 1).bit_length()
    bounds = np.where(np.arange(leaf_count) < n, 0, np.inf)
    winners = np.arange(-leaf_count, leaf_count)
    for node in range(leaf_count - 1, 0, -1):
        winners[node] = winners[2 * node]
    merges, merge_count = np.zeros((n - 1, 5)), 0
    while merge_count < n - 1:
        check_cancelled()
        merge_count = _run_merges(
            centers, keys, links, state, bounds, winners, weighted, merges, merge_count
        )
    integer_columns = merges[:, :4].astype(np.int64)
    return Dendrogram(
        order[integer_columns[:, :2]], integer_columns[:, 2:], np.sqrt(merges[:, 4])
    )


@jit_sum
def _find_nearest_cluster(
    centers: np.ndarray, keys: np.ndarray, links: np.ndarray, a: int
) -> tuple[int, float]:
    # The distance along the main axis is a lower bound, so each scan can stop early.
    best, partner = np.inf, -1
    for side in range(2):
        b = links[side, a]
        while b >= 0 and (keys[b] - keys[a]) ** 2 < best:
            squared = 0.0
            for f in range(centers.shape[1]):
                gap = centers[np.uint64(a), f] - centers[np.uint64(b), f]
                squared += gap * gap
            if squared < best:
                best, partner = squared, b
            b = links[side, np.uint64(b)]
    return partner, best


@jit
def _update_tournament(winners: np.ndarray, bounds: np.ndarray, a: int) -> None:
    node = (len(bounds) + a) // 2
    while node:
        left, right = winners[2 * node], winners[2 * node + 1]
        winners[node] = right if bounds[right] < bounds[left] else left
        node //= 2


@jit
def _link_nodes(links: np.ndarray, before: int, after: int) -> None:
    if before >= 0:
        links[1, before] = after
    if after >= 0:
        links[0, after] = before


@jit
def _run_merges(
    centers: np.ndarray,
    keys: np.ndarray,
    links: np.ndarray,
    state: np.ndarray,
    bounds: np.ndarray,
    winners: np.ndarray,
    weighted: bool,
    merges: np.ndarray,
    merge_count: int,
) -> int:
    """Run a bounded number of searches, and return the merge count."""
    # Each cluster caches its nearest neighbour as of its last search, and a tournament
    # tree gives the minimum such distance. Of any two clusters, the one that searched
    # later has seen the other, so that minimum is the closest pair unless the partner
    # has changed since. `links` is a doubly linked list in the order of `keys`.
    partner, searched_at, changed_at, size = state[0], state[1], state[2], state[3]
    for _ in range(_SEARCHES_PER_CHECKPOINT):
        if merge_count == len(merges):
            break
        a = winners[1]
        if changed_at[partner[a]] <= searched_at[a]:
            a, b, height = min(a, partner[a]), max(a, partner[a]), bounds[a]
            row = merges[merge_count]
            row[0], row[1], row[2], row[3], row[4] = a, b, size[a], size[b], height
            merge_count += 1
            size[a] += size[b]
            changed_at[a], changed_at[b], bounds[b] = merge_count, merge_count, np.inf
            _update_tournament(winners, bounds, b)
            fraction = size[b] / size[a] if weighted else 0.5
            for f in range(centers.shape[1]):
                centers[a, f] += fraction * (centers[b, f] - centers[a, f])
            keys[a] += fraction * (keys[b] - keys[a])
            _link_nodes(links, links[0, b], links[1, b])
            before, after = links[0, a], links[1, a]
            _link_nodes(links, before, after)
            while after >= 0 and keys[after] < keys[a]:
                before, after = after, links[1, after]
            while before >= 0 and keys[before] > keys[a]:
                before, after = links[0, before], before
            _link_nodes(links, before, a)
            _link_nodes(links, a, after)
        partner[a], bounds[a] = _find_nearest_cluster(centers, keys, links, a)
        searched_at[a] = merge_count
        _update_tournament(winners, bounds, a)
    return merge_count
