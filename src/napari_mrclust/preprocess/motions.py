"""Apply estimated rigid motions to channels, and save them with a result."""

from collections.abc import Mapping
from dataclasses import replace

from ..core.provenance import Motion
from ..core.raster import Source
from ..core.volume import Volume
from ..spatial.resample import get_native_source, resample_source
from .scan import Estimate, Quality, Scan


class Motions(Estimate, kind="motions"):
    """The motion of each channel, by which a reopened result moves it again."""

    motions: dict[str, Motion]

    def attach_to(self, scan: Scan) -> Scan:
        if all(scan.volume.motions.get(n) is m for n, m in self.motions.items()):
            return scan
        return replace(scan, volume=apply_motions(scan.volume.unaligned, self.motions))

    def assess_quality(self) -> Quality:
        max_mm = max((m.mm for m in self.motions.values()), default=0.0)
        return Quality(
            {"motion mm": max_mm}, describe_unconfirmed_motions(self.motions)
        )


def apply_motions(
    volume: Volume,
    motions: Mapping[str, Motion],
    padded_with_nan: Mapping[str, Source] = {},
) -> Volume:
    """Resample channels lazily by `motions`, once, from their native grids.

    `padded_with_nan` replaces channels on those grids.
    """
    changed: dict[str, Source] = {}
    for name, array in volume.channels.items():
        source, native_grid = get_native_source(array, volume.grid)
        source = padded_with_nan.get(name, source)
        if name in motions and motions[name].moved:
            changed[name] = resample_source(
                source, native_grid, volume.grid, motions[name].matrix
            )
        elif name in padded_with_nan:
            is_on_grid = native_grid is volume.grid
            changed[name] = (
                source
                if is_on_grid
                else resample_source(source, native_grid, volume.grid)
            )
    return replace(
        volume,
        channels={**volume.channels, **changed},
        motions=motions,
        originals={name: volume[name] for name in changed},
        pyramid={n: p for n, p in volume.pyramid.items() if n not in changed},
    )


def describe_unconfirmed_motions(motions: Mapping[str, Motion]) -> tuple[str, ...]:
    """Return a quality warning for each failed registration."""
    return tuple(
        f"'{name}' could not be aligned to '{m.onto}', for lack of edges in common; "
        "check that they lie on each other."
        for name, m in motions.items()
        if not m.confirmed
    )
