"""One subject of a cohort: its image files, and how they are opened as a volume."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.aliases import ImageLike, MaskLike
from ..core.errors import InputError
from ..core.image_names import CONTRASTS, get_contrast, parse_image_name
from ..core.image_roles import ImageRole, classify_image
from ..core.matching import match_names
from ..core.volume import Volume, make_unique_names, quote_names, rename_channels
from ..io.directories import (
    contains_mask,
    exclude_phase_channels,
    get_stem,
    sort_naturally,
)
from ..io.images import read_images, resolve_path
from ..io.loading import combine_volumes

MANIFEST_DIRECTORY = ".batch"
"""The hidden directory that marks the output of a batch, which is never a subject."""

DEFAULT_CHANNEL = "image"
"""The channel name of a subject's only file or directory, if it has no better one."""

REGION_ROLES = ("mask", "reference_region", "lesion_mask")
"""The `Subject` fields, and workflow parameters, that hold a region of the scan."""

_RESERVED_NAMES = re.compile(
    r"(cohort|sweep)\.csv|model\.json|index\.html|(con|prn|aux|nul|com\d|lpt\d)(\..*)?",
    re.IGNORECASE,
)
"""The batch's own file names, and Windows device names."""


@dataclass(frozen=True, eq=False)
class Subject:
    """The inputs of one subject of a cohort.

    Attributes
    ----------
    files
        Image paths by channel name. A multichannel file keeps its own channel names.
    optional_files
        Images that are used only if they are requested by name.
    mask_names
        The keys of `optional_files` that are masks.
    measured_files
        Images that are measured in each class, and not clustered.
    volume
        The scan, if it was not passed as files.
    directory
        Where mask patterns are resolved.
    is_inferred, is_listed
        Whether the files were grouped by their directory, or listed by the user.
    error
        Why the subject cannot be processed, if that is known without opening it.
    """

    name: str
    files: Mapping[str, Path] = field(default_factory=dict)
    optional_files: Mapping[str, Path] = field(default_factory=dict)
    measured_files: Mapping[str, Path] = field(default_factory=dict)
    volume: Volume | None = None
    directory: Path | None = None
    mask: MaskLike = None
    reference_region: MaskLike = None
    lesion_mask: MaskLike = None
    notes: tuple[str, ...] = ()
    is_inferred: bool = False
    is_listed: bool = False
    error: str = ""
    mask_names: tuple[str, ...] = ()

    @property
    def directory_name(self) -> str:
        """The name as a unique directory name that is valid on any system."""
        safe_name = re.sub(r"[^\w .+-]", "_", self.name)[:50].strip(". ")
        if (
            safe_name
            and safe_name == self.name
            and not _RESERVED_NAMES.fullmatch(safe_name)
        ):
            return os.fsdecode(safe_name.encode())  # UTF-8 even in an ASCII locale
        digest = zlib.crc32(self.name.encode(errors="replace"))
        return os.fsdecode(
            f"{safe_name.replace('.', '_')}-{digest:08x}".lstrip("-").encode()
        )

    @property
    def regions(self) -> dict[str, ImageLike]:
        """The `REGION_ROLES` fields that are set, as workflow arguments."""
        regions = {name: getattr(self, name) for name in REGION_ROLES}
        return {name: region for name, region in regions.items() if region is not None}

    def select_channels(self, channels: Sequence[str]) -> Subject:
        """Return a copy with only the files of `channels`; all files if it is empty."""
        all_files = {**self.optional_files, **self.files}
        if self.error or not (channels and all_files):
            return self
        for files in (self.files, all_files):
            try:
                return replace(self, files=self._select_files(files, channels))
            except InputError as error:
                message = str(error)
        is_bids = not self.is_listed and all(map(_is_bids_file, self.files.values()))
        if is_bids and any(map(_get_requested_entities, channels)):
            return replace(self, error=message)
        return self  # the channels may be inside a multichannel file

    def _select_files(
        self,
        files: Mapping[str, Path],
        names: Sequence[str],
        description: str = "The channel",
    ) -> dict[str, Path]:
        """Return the file for each name; a BIDS file must have all of its entities."""
        selected: dict[str, Path] = {}
        remaining = dict(files)

        def is_later_run(key: str) -> bool:
            return key not in self.files and "run" in parse_image_name(key).entities

        for name in names:
            entities = set() if self.is_listed else _get_requested_entities(name)
            if not (entities and any(map(_is_bids_file, remaining.values()))):
                keys = [
                    key for key in remaining if key == name or not is_later_run(key)
                ]
                (key,) = match_names(keys, [name], description)
                selected[key] = remaining.pop(key)
                continue
            stems = {key: get_stem(path) for key, path in remaining.items()}
            keys = [
                key
                for key, stem in stems.items()
                if entities <= set(stem.casefold().split("_"))
                and ("run" in parse_image_name(name).entities or not is_later_run(key))
            ]
            if not keys:
                raise InputError(
                    f"{description} '{name}' is missing from "
                    f"{quote_names(stems.values())}."
                )
            (key,) = match_names(keys, [name], description)
            selected[name] = remaining.pop(key)
        return selected

    def select_measured_files(
        self, names: Sequence[str], channels: Sequence[str]
    ) -> Subject:
        """Return a copy with the images `names`, except `channels`, in
        `measured_files`.
        """
        names = [name for name in names if name not in channels]
        if self.error or not names:
            return self
        all_files = {**self.optional_files, **self.files}
        try:
            paths = list(
                self._select_files(all_files, names, "The image to measure").values()
            )
        except InputError as error:
            return replace(self, error=str(error))
        return replace(
            self,
            files={k: path for k, path in self.files.items() if path not in paths},
            measured_files=dict(zip(names, paths, strict=True)),
        )

    def open_volume(
        self, channels: Sequence[str] = (), grid: str | None = None
    ) -> Volume:
        """Read `channels`, or all if empty, on the grid of the channel named `grid`.

        Names are matched as `apply` matches them.
        """
        if self.error:
            raise InputError(self.error)
        if self.volume is not None:
            return self.volume.select(*_match_channels(self.volume.names, channels))
        volumes, stored_names = [], []
        for name, path in self.files.items():
            file_volumes = read_images(path, selects_channels=bool(channels))
            if not channels:
                file_volumes = exclude_phase_channels(file_volumes)
                self._check_not_mask(name, file_volumes[0])
            file_channels = [
                channel for volume in file_volumes for channel in volume.names
            ]
            if len(file_channels) == 1 and not (
                name == DEFAULT_CHANNEL and get_contrast(file_channels[0])
            ):
                file_volumes = [rename_channels(file_volumes[0], [name])]
            volumes += file_volumes
            stored_names += file_channels
        names = make_unique_names(name for volume in volumes for name in volume.names)
        base = grid and _match_channels(names, [grid])[0]
        volume = combine_volumes(volumes, _match_channels(names, channels), base)
        loaded_as = dict(zip(names, make_unique_names(stored_names), strict=True))
        return replace(
            volume,
            files=tuple(resolve_path(path) for path in self.files.values()),
            loaded_as=loaded_as,
            base=loaded_as.get(volume.base, ""),
            notes=(*self.notes, *volume.notes),
        )

    def _check_not_mask(self, name: str, volume: Volume) -> None:
        """Refuse a channel whose name states no role and whose values are a mask's."""
        is_unknown = classify_image(name) is ImageRole.UNKNOWN
        if is_unknown and len(self.files) > 1 and contains_mask(volume):
            raise InputError(
                f"'{name}' ('{self.files[name]}') has the values of a mask, but is not "
                f"named as one; give --mask '{name}', or name the channels with "
                "--channels."
            )


def sort_by_contrast(files: Mapping[str, Path]) -> dict[str, Path]:
    """Sort `files` in the order of `CONTRASTS`, so that all subjects agree.

    The first channel, T1 if there is one, determines the grid and the class order.
    """
    ranks = {contrast: rank for rank, contrast in enumerate((*CONTRASTS, None))}
    return {n: files[n] for n in sorted(files, key=lambda n: ranks[get_contrast(n)])}


def filter_subdirectories(paths: Iterable[Path]) -> list[Path]:
    """Return the directories among `paths`, sorted, except the outputs of batches."""
    return [
        path
        for path in sort_naturally(paths)
        if path.is_dir() and not os.path.exists(path / MANIFEST_DIRECTORY)  # noqa: PTH110
    ]


def _is_bids_file(path: Path) -> bool:
    return "sub" in parse_image_name(get_stem(path)).entities


def _get_requested_entities(name: str) -> set[str]:
    """Return the ``key-value`` pairs that a BIDS file needs to match `name`."""
    entities = parse_image_name(name).entities
    if "sub" in entities:  # a model's channel, named after the fitted file
        return set()
    return {f"{key}-{value}".casefold() for key, value in entities.items()}


def _match_channels(names: Sequence[str], requested_names: Sequence[str]) -> list[str]:
    """Return the match in `names` for each requested name; all if none is requested."""
    return (
        match_names(names, requested_names)
        if requested_names and names
        else list(names)
    )
