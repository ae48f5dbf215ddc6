"""Load a saved directory as a result, with its source images if they are unchanged."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from ...core.aliases import PathLike, VolumeLike
from ...core.errors import InputError
from ...core.grid import Grid
from ...core.raster import Raster, Source, get_chunk_shape, read_region, stack_sources
from ...core.regions import Region
from ...core.sparse import SparseLabels
from ...core.volume import Volume, rename_channels
from ...edits.label_map import Paint
from ...engine.tasks import run_tasks
from ...engine.tiles import list_tiles, load_if_small
from ...io.axes import IDENTITY_ORIENTATION
from ...io.loading import as_volume, iter_source_candidates, load
from ...io.writing import recover_directory
from ...metrics.intensities import STATISTICS
from ...metrics.slice_sums import compute_tally
from ...model import maps
from ...model.imported import IMPORTED_DRAWING
from ...model.maps import MAP_SPECS
from ...model.model import Model
from ...model.segmentation import Segmentation
from ...preprocess.masks import FULL_MASK, Mask
from ...preprocess.scan import Scan
from ...spatial.resample import resample_by_header
from ..cache import ResultCache
from ..map_providers import SOURCES_MISSING_MESSAGE, SavedMaps
from ..result import Result
from .checksums import SourceChecksums, compute_fingerprint, compute_volume_digest
from .external_edits import BLANK_SCORES_NOTE, apply_external_edit, recover_mask
from .record import (
    EDITS_FILENAME,
    MASK_NAMES,
    RECORD_FILENAME,
    ResultRecord,
    compute_state_digest,
)
from .redo_stack import restore_redo_stack
from .revisions import compute_crc32, read_revision
from .serialization import load_model, read_document
from .tables import SCORES_FILENAME, read_cache


def is_saved_result(path: PathLike) -> bool:
    """Return whether `Result.save` wrote `path`; first recover an interrupted save."""
    directory = Path(path)
    recover_directory(directory)
    return all((directory / name).is_file() for name in (RECORD_FILENAME, "model.json"))


def load_result(folder: PathLike, volume: VolumeLike | None = None) -> Result:
    """Reopen a saved result with its names, colours, edits and marks.

    Parameters
    ----------
    folder
        A directory that `Result.save` wrote.
    volume
        The images that were clustered, if they have moved or were not files. Without
        them, the saved maps and tables are available, but no others can be computed.

    Notes
    -----
    If the notes say that the source images are missing, pass them as `volume`.

    Examples
    --------
    >>> result.save("out")
    >>> reopened = mr.load_result("out")
    """
    directory = Path(folder).expanduser()
    if not is_saved_result(directory):
        raise InputError(
            f"'{directory}' is not a saved result: it has no {RECORD_FILENAME} and "
            "model.json."
        )
    revision = read_revision(directory)  # first, so a concurrent save is a conflict
    saved = _open_directory(directory)
    result = _load_with_sources(saved, volume) or _load_without_sources(saved)
    result.revisions.set_revision(directory, saved.record.directory_id, revision)
    return result


@dataclass(frozen=True, eq=False)
class _SavedDirectory:
    """The validated record, model and labels of a saved result."""

    path: Path
    record: ResultRecord
    model: Model
    grid: Grid
    labels: Source
    is_edited: bool
    """Whether another program changed the labels file after the save."""
    _images: dict[str, Source] = field(default_factory=dict)

    def read_image(self, name: str, nearest: bool = False) -> Source:
        """Read the image at the relative path `name`, which has no suffix, once."""
        if name not in self._images:
            path = self.path / f"{name}{self.record.suffix}"
            volume = load(path)
            steps = [*self.model.steps, *(entry.step for entry in self.record.redo)]
            is_label_drawing = name == f"drawings/{IMPORTED_DRAWING}" or any(
                isinstance(step, Paint) and name == f"drawings/{step.name}"
                for step in steps
            )
            spec = MAP_SPECS.get(name)
            row_count = spec.get_row_count(self.model) if spec else 1
            if len(volume.names) != row_count or (
                is_label_drawing and volume[volume.names[0]].dtype.kind == "f"
            ):
                raise InputError(f"'{path}' is damaged, or belongs to another result.")
            self._images[name] = _resample_to_grid(volume, self.grid, nearest)
        return self._images[name]


def _open_directory(directory: Path) -> _SavedDirectory:
    """Read the record, model and labels in `directory`, and check that they agree."""
    record = read_document(directory / RECORD_FILENAME, ResultRecord)
    model = load_model(directory)
    if record.scaling.used != model.scaling.used or not (
        len(record.channels) == len(record.scaling.scale) == len(model.channels)
    ):
        raise InputError(
            f"'{directory}' is damaged: its {RECORD_FILENAME} is of another model."
        )
    labels_path = directory / f"labels{record.suffix}"
    label_volume = load(labels_path)
    if len(label_volume.names) > 1:
        raise InputError(f"'{labels_path}' holds several images, not one label map.")
    file_grid = label_volume.grid
    grid = Grid(
        record.shape,
        np.array(record.affine),
        None if record.orientation is None else record.orientation.astype(int),
        file_grid.header,
        assumed_ras=file_grid.assumed_ras,
    )
    is_edited = compute_crc32(labels_path) != record.labels_checksum
    if not (is_edited or _is_same_lattice(grid, file_grid)):
        raise InputError(
            f"'{directory}' is damaged: its labels have {file_grid}, but its "
            f"{RECORD_FILENAME} has {grid}."
        )
    labels = _resample_to_grid(label_volume, grid, nearest=True)
    return _SavedDirectory(directory, record, model, grid, labels, is_edited)


def _is_same_lattice(first: Grid, second: Grid) -> bool:
    """Return whether two grids have the same sizes and corners, in any axis order."""
    if sorted(first.shape) != sorted(second.shape):
        return False
    if not (first.in_scanner_space and second.in_scanner_space):
        return True
    corners = [
        np.array([(*c, 1) for c in product(*((0, n - 1) for n in grid.shape[::-1]))])
        @ grid.affine[:3].T
        for grid in (first, second)
    ]
    distances = np.abs(corners[0][:, None] - corners[1]).max(axis=2)
    return bool(distances.min(axis=0).max() < min(second.spacing) / 4)


def _load_with_sources(
    saved: _SavedDirectory, volume: VolumeLike | None
) -> Result | None:
    """Load the result on `volume` or the recorded images; None if those are gone."""
    if (sources := _find_sources(saved, volume)) is None:
        return None
    result, drawings = _restore_state(saved, sources)
    if saved.is_edited:
        return result.with_labels(saved.labels)
    result = _attach_saved_labels(result, saved)
    try:
        cache = read_cache(saved.path / SCORES_FILENAME, result.segmentation)
    except InputError:
        cache = ResultCache()  # the scores are recomputed on demand
    if not _has_blank_scores(cache):
        result = replace(result, cache=cache)
    result = restore_redo_stack(result, saved.record.redo, drawings)
    _check_state_digest(saved, result)
    if saved.record.digest or _reproduces_saved_errors(result):
        return result
    if volume is not None:
        raise _make_mismatch_error(saved.path)
    return None


def _load_without_sources(saved: _SavedDirectory) -> Result:
    """Load a result whose maps and scores are the saved ones."""
    record = saved.record
    result, drawings = _restore_state(saved, _make_placeholder_volume(saved))
    result = _attach_saved_labels(result, saved)
    cache = read_cache(saved.path / SCORES_FILENAME, result.segmentation)
    saved_maps = {
        name: saved.read_image(name, MAP_SPECS[name].is_label_map)
        for name in dict.fromkeys(["typicality", *record.maps])
    }
    provider = SavedMaps(saved_maps, SourceChecksums(record.fingerprint, record.digest))
    notes = (*result.notes, SOURCES_MISSING_MESSAGE)
    if saved.is_edited or _has_blank_scores(cache):
        notes = (*notes, BLANK_SCORES_NOTE)
    result = replace(result, map_provider=provider, cache=cache, notes=notes)
    if saved.is_edited:
        quantized = saved.read_image("quantized")
        result = apply_external_edit(result, provider, saved.labels, quantized)
    if result.cache.channel_intensities is None:
        shape = (len(record.channels), len(result.model.classes), len(STATISTICS))
        result.cache.channel_intensities = np.full(shape, np.nan)
    if saved.is_edited:
        return result
    return restore_redo_stack(result, record.redo, drawings)


def _restore_state(
    saved: _SavedDirectory, volume: Volume
) -> tuple[Result, dict[str, Source]]:
    """Return the saved result on `volume`, and all drawings, undone ones included."""
    record, model = saved.record, saved.model
    mask = saved.labels
    if record.mask_file:
        mask = saved.read_image(record.mask_file, nearest=True)
    elif saved.is_edited and all(
        (saved.path / f"{name}{record.suffix}").exists()
        for name in ("quantized", "typicality")
    ):
        mask = load_if_small(
            recover_mask(saved.read_image("quantized"), saved.read_image("typicality"))
        )
    has_mask_file = any(name + record.suffix in record.files for name in MASK_NAMES)
    scan = Scan(volume, FULL_MASK, record.scaling, record.bias)
    for estimate in record.estimates:
        scan = scan.with_estimate(estimate)
    drawings = {name: saved.read_image(f"drawings/{name}") for name in record.drawings}
    drawings |= _read_sparse_drawings(saved.path / EDITS_FILENAME, record)
    undone_drawings = {entry.drawing for entry in record.redo}
    scan = replace(
        scan,
        mask=Mask(record.mask, mask, is_saved=has_mask_file),
        priors=tuple(map(saved.read_image, record.priors)) or scan.priors,
        drawings={n: d for n, d in drawings.items() if n not in undone_drawings},
    )
    if model.context.priors not in (0, len(scan.priors)):
        raise InputError(f"'{saved.path}' is damaged: it lacks the model's prior maps.")
    if model.has_imported_labels and IMPORTED_DRAWING not in scan.drawings:
        raise InputError(f"'{saved.path}' is damaged: it lacks the imported labels.")
    transient_notes = (SOURCES_MISSING_MESSAGE, BLANK_SCORES_NOTE)
    result = Result(
        Segmentation(scan, model),
        notes=tuple(note for note in record.notes if note not in transient_notes),
        trace=record.trace,
        thresholds=record.thresholds,
        marks=record.marks,
        subject=record.subject,
        history=record.history,
    )
    return result, drawings


def _attach_saved_labels(result: Result, saved: _SavedDirectory) -> Result:
    """Return `result` with the saved labels in place of computed ones."""
    labels = saved.labels
    if (
        not saved.is_edited
        and isinstance(labels, np.ndarray)
        and labels.max() > saved.model.labels[-1]
    ):
        raise InputError(f"'{saved.path}' is damaged: its labels are of another model.")
    return result.with_segmentation(replace(result.segmentation, stored_labels=labels))


def _has_blank_scores(cache: ResultCache) -> bool:
    """Return whether the scores were saved after an external edit without sources."""
    return cache.tally is not None and bool(np.isnan(cache.tally.errors).any())


def _check_state_digest(saved: _SavedDirectory, result: Result) -> None:
    """Raise if the model, record or a drawing changed and now gives other labels."""
    expected = saved.record.state_digest
    if not expected or compute_state_digest(saved.record, saved.path) == expected:
        return
    computed = maps.make_label_map(Segmentation(result.segmentation.scan, result.model))
    regions = list_tiles(saved.labels.shape, get_chunk_shape(computed))
    is_equal = partial(_is_equal_in_region, computed, saved.labels)
    if not all(run_tasks(is_equal, regions, "Checking labels")):
        raise InputError(
            f"'{saved.path}' is damaged: model.json, {RECORD_FILENAME} or a drawing "
            "changed after saving, and no longer gives the saved labels."
        )


def _is_equal_in_region(first: Source, second: Source, region: Region) -> bool:
    return np.array_equal(read_region(first, region), read_region(second, region))


def _reproduces_saved_errors(result: Result) -> bool:
    """Compare recomputed and saved errors, since format 1 checksums only one slice."""
    return result.cache.tally is None or np.allclose(
        compute_tally(result.segmentation).errors, result.cache.tally.errors, rtol=1e-4
    )


def _read_sparse_drawings(path: Path, record: ResultRecord) -> dict[str, Source]:
    """Read the run-length tables named in `record.edits` from the archive `path`."""
    if not record.edits:
        return {}
    try:
        with np.load(path) as archive:
            return {
                name: SparseLabels.from_saved_runs(record.shape, archive[name])
                for name in record.edits
            }
    except Exception as error:  # zipfile and numpy raise many unrelated types
        raise InputError(f"'{path}' cannot be read: {error}") from error


def _resample_to_grid(volume: Volume, grid: Grid, nearest: bool) -> Source:
    """Return a saved image in the axis order of `grid`, which need not be (S, A, R)."""
    target = (
        grid
        if grid.in_scanner_space
        else replace(grid, orientation=IDENTITY_ORIENTATION)
    )
    rows = [
        resample_by_header(volume[n], volume.grid, target, n, nearest)
        for n in volume.names
    ]
    # A map in memory stays valid when its directory is overwritten.
    return load_if_small(rows[0] if len(rows) == 1 else stack_sources(*rows))


def _find_sources(saved: _SavedDirectory, volume: VolumeLike | None) -> Volume | None:
    """Return the source images from `volume`, or else from their recorded paths."""
    record = saved.record
    if volume is not None:
        candidate = as_volume(volume).unaligned
        sources = _match_sources(candidate, saved) or _reload_sources(
            candidate.files, saved
        )
        if sources is None:
            raise _make_mismatch_error(saved.path)
        return sources
    moved = [record.relocate_path(path, saved.path) for path in record.sources]
    original = [Path(path) for path in record.sources]
    locations = {tuple(map(Path.resolve, paths)): paths for paths in (moved, original)}
    for paths in locations.values():
        if sources := _reload_sources(paths, saved):
            return sources
    return None


def _reload_sources(paths: Sequence[Path], saved: _SavedDirectory) -> Volume | None:
    """Read the recorded channels from `paths`; return None if they are not there."""
    if not (paths and all(path.exists() for path in paths)):
        return None
    channels, series = saved.record.channels, dict(saved.record.series)
    with suppress(InputError):
        for candidate in iter_source_candidates(paths, saved.grid, channels, series):
            if volume := _match_sources(candidate, saved):
                return volume
    return None


def _match_sources(volume: Volume, saved: _SavedDirectory) -> Volume | None:
    """Return `volume` with the recorded names and grid; None if its voxels differ."""
    record, grid = saved.record, saved.grid
    if set(record.channels) <= set(volume.names):
        volume = volume.select(*record.channels)
    if (volume.shape, len(volume.names)) != (grid.shape, len(record.channels)):
        return None
    if compute_fingerprint(volume) != record.fingerprint:
        return None
    if record.digest and compute_volume_digest(volume) != record.digest:
        return None
    file_names = [volume.loaded_as.get(name, name) for name in volume.names]
    loaded_as = (
        dict(zip(record.channels, file_names, strict=True)) if volume.files else {}
    )
    volume = rename_channels(volume, record.channels)
    # Equal voxels under other identifiers never replace the recorded series.
    series = dict(record.series) or volume.series
    return replace(volume, grid=grid, loaded_as=loaded_as, series=series)


def _make_mismatch_error(directory: Path) -> InputError:
    return InputError(f"These are not the images that '{directory}' was made from.")


def _make_placeholder_volume(saved: _SavedDirectory) -> Volume:
    """Return a volume with the recorded metadata, whose channels raise when read."""
    record, grid = saved.record, saved.grid
    channels = {
        name: Raster(_raise_sources_missing, grid.shape, np.dtype(dtype), (1, 1, 1))
        for name, dtype in zip(record.channels, record.dtypes, strict=True)
    }
    files = tuple(map(Path, record.sources))
    return Volume(channels, grid, files=files, series=dict(record.series))


def _raise_sources_missing(region: Region) -> np.ndarray:
    raise InputError(SOURCES_MISSING_MESSAGE)
