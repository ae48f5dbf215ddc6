"""Where a result's maps come from: its source images, or the files of a save."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ..core.errors import InputError
from ..core.raster import Source
from ..core.volume import Volume
from ..model.maps import MAP_SPECS, get_map_spec
from .storage.checksums import SourceChecksums, compute_source_checksums

if TYPE_CHECKING:
    from .result import Result

SOURCES_MISSING_MESSAGE = (
    "The source images are missing or have changed, so only the saved maps and "
    "tables are available; pass them as load_result(folder, volume)."
)


class MapProvider(Protocol):
    """The operations of a result that depend on whether its source images exist."""

    def get_map(self, result: Result, name: str) -> Source:
        """Return the lazy map `name` of `result`."""

    def can_provide(self, name: str) -> bool:
        """Return False if the map `name` needs source images that are missing."""

    def list_maps_to_save(self, result: Result) -> list[str]:
        """Return the names of the maps that `Result.save` writes without a request."""

    def get_source_checksums(self, volume: Volume) -> SourceChecksums:
        """Return the checksums of the source images of `volume`."""

    def require_sources(self) -> None:
        """Raise `InputError` if the source images are missing."""


class ComputedMaps:
    """A `MapProvider` that computes every map from the source images."""

    def get_map(self, result: Result, name: str) -> Source:
        return get_map_spec(name).compute(result)

    def can_provide(self, name: str) -> bool:
        return True

    def list_maps_to_save(self, result: Result) -> list[str]:
        return _list_default_maps(result)

    def get_source_checksums(self, volume: Volume) -> SourceChecksums:
        return compute_source_checksums(volume)

    def require_sources(self) -> None:
        pass


@dataclass(frozen=True, eq=False)
class SavedMaps:
    """A `MapProvider` that reads a saved directory, because the images are missing."""

    maps: Mapping[str, Source]
    """The saved maps by name, except those that can be derived from the labels."""
    source_checksums: SourceChecksums

    def get_map(self, result: Result, name: str) -> Source:
        if name in self.maps:
            return self.maps[name]
        # A map that reads the missing channels raises when it is computed.
        return get_map_spec(name).compute(result)

    def can_provide(self, name: str) -> bool:
        return name in self.maps or not get_map_spec(name).needs_sources

    def list_maps_to_save(self, result: Result) -> list[str]:
        return [*filter(self.can_provide, _list_default_maps(result)), *self.maps]

    def get_source_checksums(self, volume: Volume) -> SourceChecksums:
        return self.source_checksums

    def require_sources(self) -> None:
        raise InputError(SOURCES_MISSING_MESSAGE)


def _list_default_maps(result: Result) -> list[str]:
    return [
        name for name, spec in MAP_SPECS.items() if spec.is_saved_by_default(result)
    ]
