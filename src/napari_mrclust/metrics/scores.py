"""Compute all scores of a segmentation in as few passes over its source as possible."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..engine.sampling import are_in_memory
from ..engine.spill import SpillList
from ..engine.tasks import get_cluster_client, get_scheduler, stream_tasks
from ..model.segmentation import LabelledBox, Segmentation
from ..preprocess.sample import SINGLE_VOXEL
from .sicm import DEFAULT_SICM_THRESHOLD, SICM, make_close_counter
from .slice_sums import (
    BoxLocation,
    MaskedVoxels,
    Reducer,
    SliceTableSum,
    Tally,
    TallyAccumulator,
    reduce_boxes,
    sum_typicality,
)

type _CloseCounter = Callable[[MaskedVoxels], np.ndarray]


class SicmKey(NamedTuple):
    """The parameters that distinguish the SICM scores of one segmentation."""

    threshold: float
    use_blocks: bool


@dataclass(eq=False)
class ScoreCache:
    """The scores that have been computed for one label map."""

    tally: Tally | None = None
    typicality_sums: np.ndarray | None = None
    """The sum of typicality in each slice along z, then y, then x."""
    sicms: dict[SicmKey, SICM] = field(default_factory=dict)


def get_sicm_key(
    segmentation: Segmentation,
    threshold: float = DEFAULT_SICM_THRESHOLD,
    use_blocks: bool = True,
) -> SicmKey:
    """Return the cache key of a SICM; `use_blocks` applies only to block models."""
    has_blocks = segmentation.model.context.block != SINGLE_VOXEL
    return SicmKey(float(threshold), use_blocks and has_blocks)


def is_out_of_core(segmentation: Segmentation) -> bool:
    """Return whether a pass has to read channels that are not in memory."""
    return not are_in_memory(list(segmentation.scan.volume.channels.values()))


def compute_scores(
    segmentation: Segmentation,
    cache: ScoreCache,
    *,
    typicality: bool = False,
    sicm_keys: Sequence[SicmKey] = (),
    reducers: Sequence[Reducer] = (),
    spill_directory: Path | None = None,
    labels: np.ndarray | None = None,
) -> None:
    """Add the tally and the requested scores to `cache`, unless they are in it.

    SICM needs the exact class means, which are known only after the first pass. For an
    out-of-core source, that pass spills the masked voxels and SICM reads the spill.

    Parameters
    ----------
    typicality, sicm_keys
        The scores to compute in addition to the tally.
    reducers
        Additional work for the first pass.
    spill_directory
        Location of the spill file; by default the system's temporary directory.
    labels
        An array that one of `reducers` fills, so that SICM need not classify again.
    """
    needs_tally = cache.tally is None
    if needs_tally and is_out_of_core(segmentation):  # avoid a later pass
        typicality, sicm_keys = True, [*sicm_keys, get_sicm_key(segmentation)]
    needs_typicality = typicality and cache.typicality_sums is None
    missing_keys = [key for key in dict.fromkeys(sicm_keys) if key not in cache.sicms]
    tallying, typicality_total = (
        TallyAccumulator(segmentation),
        SliceTableSum(segmentation.shape),
    )
    # Typicality goes first: it computes the labels, which later reducers then reuse.
    pending = [Reducer(sum_typicality, typicality_total.add)] * needs_typicality
    pending += [*reducers, *[tallying.reducer] * needs_tally]
    with closing(SpillList(spill_directory)) as spill:
        if cache.tally is None:
            if missing_keys and _can_spill(segmentation, spill_directory):
                pending.append(
                    Reducer(
                        MaskedVoxels.from_box, lambda *item: spill.append(item), False
                    )
                )
            reduce_boxes(segmentation, pending, "Scoring")
            cache.tally, pending = tallying.tally, []
            if labels is not None:
                segmentation = replace(segmentation, stored_labels=labels)
        tally = cache.tally
        totals = [SliceTableSum(segmentation.shape) for _ in missing_keys]
        counters = [
            make_close_counter(segmentation, tally, *key) for key in missing_keys
        ]

        def add_counts(location: BoxLocation, counts: list[np.ndarray]) -> None:
            for total, table in zip(totals, counts, strict=True):
                total.add(location, table)

        if len(spill):
            stream_tasks(
                partial(_count_spilled_box, counters, spill),
                range(len(spill)),
                "Scoring SICM",
                lambda item: add_counts(*item),
                local=True,
            )
        elif missing_keys:
            pending.append(Reducer(partial(_count_box, counters), add_counts))
            reduce_boxes(segmentation, pending, "Scoring SICM")
        elif pending:
            reduce_boxes(segmentation, pending, "Scoring")
    if needs_typicality:
        cache.typicality_sums = typicality_total.table
    for key, total in zip(missing_keys, totals, strict=True):
        cache.sicms[key] = SICM.from_counts(
            segmentation, tally, key.threshold, total.table
        )


def _can_spill(segmentation: Segmentation, directory: Path | None) -> bool:
    """Return whether spilling the masked voxels to `directory` saves a read."""
    scan = segmentation.scan
    sizes = [np.dtype(c.dtype).itemsize for c in scan.volume.channels.values()]
    voxel_bytes = 2 + sum(max(size, 4) if scan.bias else size for size in sizes)
    # Distributed workers would have to send every voxel to this process.
    is_local = is_out_of_core(segmentation) and not get_cluster_client(get_scheduler())
    return is_local and SpillList.has_capacity(
        voxel_bytes * prod(segmentation.shape), directory
    )


def _count_box(
    counters: Sequence[_CloseCounter], labelled: LabelledBox
) -> list[np.ndarray]:
    voxels = MaskedVoxels.from_box(labelled)
    return [count(voxels) for count in counters]


def _count_spilled_box(
    counters: Sequence[_CloseCounter], spill: SpillList, index: int
) -> tuple[BoxLocation, list[np.ndarray]]:
    location, voxels = spill[index]
    return location, [count(voxels) for count in counters]
