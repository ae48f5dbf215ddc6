"""Write a result to a directory, atomically."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from ...core.errors import InputError
from ...core.raster import Source, convert_source
from ...core.records import to_json
from ...core.sparse import SparseLabels
from ...core.volume import quote_names
from ...engine.tasks import run_concurrently
from ...io.atomic import stage_directory
from ...io.formats import get_format
from ...io.images import WRITE_SUFFIXES, write_image
from ...io.writing import lock_output_directory
from ...model import maps
from ...model.maps import get_map_spec
from ...model.segmentation import Segmentation
from ...preprocess.stages.priors import UserPriors
from ...subjects.display_name import infer_subject_name
from ..measurements import MeasuredImages, iter_image_files
from .checksums import SourceChecksums, compute_fingerprint
from .record import (
    EDITS_FILENAME,
    MASK_NAMES,
    RECORD_FILENAME,
    RedoEntry,
    ResultRecord,
    compute_state_digest,
)
from .redo_stack import export_redo_stack
from .revisions import compute_crc32, list_zarr_members, read_revision
from .save_pass import run_save_pass
from .serialization import load_model, read_document, write_document
from .tables import (
    COLOR_TABLE_FILENAMES,
    LESIONS_FILENAME,
    STRUCTURES_FILENAME,
    TABLE_FILENAMES,
    write_tables,
)

if TYPE_CHECKING:
    from ..result import Result

REPORT_FILENAME = "report.html"
RESERVED_FILENAMES = (*TABLE_FILENAMES, "model.json", RECORD_FILENAME)
"""The files that every save writes, in any image format."""
_UNEDITED_MASK = "drawings/unedited mask"


@dataclass(frozen=True)
class _SavePlan:
    """The contents of one save, determined before any file is written."""

    suffix: str
    map_names: list[str]
    images: dict[str, Source]
    """Priors, dense drawings and masks, by relative path without the suffix."""
    prior_paths: tuple[str, ...]
    dense_drawing_names: tuple[str, ...]
    sparse_drawings: dict[str, Any]
    """The run-length table of each sparse drawing, by name."""
    redo_entries: list[RedoEntry]
    measure: MeasuredImages
    report: bool
    filenames: list[str]


def check_format(format: str) -> str:
    """Return the suffix of `format`; raise unless its writer is installed."""
    example = Path(f"labels.{format.lstrip('.').lower()}")
    suffix, image_format = example.name.removeprefix("labels"), get_format(example)
    if image_format is None or suffix not in WRITE_SUFFIXES:
        choices = quote_names(s[1:] for s in WRITE_SUFFIXES)
        raise InputError(f"format should be one of {choices}, not '{format}'.")
    image_format.load_module(example)
    return suffix


def save_result(
    result: Result,
    directory: Path,
    extra_maps: Sequence[str],
    measure: MeasuredImages,
    format: str | None,
    report: bool,
    overwrite: bool,
) -> Path:
    """Write `result` to `directory`; see `Result.save` for the parameters."""
    extra_maps = [extra_maps] if isinstance(extra_maps, str) else list(extra_maps)
    with lock_output_directory(directory):
        previous = _read_previous_record(directory)
        directory_id = previous.directory_id if previous else uuid4().hex
        result.revisions.check_revision(directory, directory_id)
        old_files = []
        if previous:
            old_files = [*previous.files, *[REPORT_FILENAME] * _has_report(directory)]
        if previous and overwrite and _is_same_fit(result, previous, directory):
            extra_maps += [
                name
                for name in previous.maps
                if (name != "subsegments" or not previous.thresholds)
                and result.map_provider.can_provide(name)
            ]
            remeasured = _find_measured_images(result, previous, directory, measure)
            measure, format = [remeasured, measure], format or previous.suffix
            report = report or REPORT_FILENAME in old_files
        suffix = check_format(format or "nii.gz")
        plan = _plan_save(
            result, directory, suffix, extra_maps, measure, report, old_files
        )
        _write_atomically(result, plan, directory, directory_id, old_files, overwrite)
    return directory


def _read_previous_record(directory: Path) -> ResultRecord | None:
    """Return the record in `directory`; None if it is missing or damaged."""
    try:
        return read_document(directory / RECORD_FILENAME, ResultRecord)
    except InputError:
        return None


def _has_report(directory: Path) -> bool:
    """Return whether ``report.html`` in `directory` was written by this package."""
    with suppress(OSError), (directory / REPORT_FILENAME).open("rb") as file:
        return b"MR Clustering report</title>" in file.read(4096)
    return False


def _is_same_fit(result: Result, previous: ResultRecord, directory: Path) -> bool:
    """Return whether `directory` has the fit and images of `result`, edits aside."""
    try:
        saved_classes = to_json(load_model(directory).fitted)
    except InputError:
        return False
    if result.has_sources:  # the digest would take a pass over the images
        fingerprint = compute_fingerprint(result.volume.unaligned)
    else:
        fingerprint = result.get_source_checksums().fingerprint
    is_same_model = saved_classes == to_json(result.model.fitted)
    return is_same_model and fingerprint == previous.fingerprint


def _find_measured_images(
    result: Result, previous: ResultRecord, directory: Path, measure: MeasuredImages
) -> list[MeasuredImages]:
    """List the images of `previous.measured` that exist and are not in `measure`."""
    requested = {str(key) for pair in iter_image_files(measure) for key in pair if key}
    sources_moved = tuple(map(str, result.volume.files)) != previous.sources
    images: list[MeasuredImages] = []
    for name, recorded in previous.measured:
        moved = os.path.normpath(previous.relocate_path(recorded, directory.resolve()))
        candidates = [moved, recorded] if sources_moved else [recorded, moved]
        path = next(filter(os.path.exists, candidates), None)
        if path and requested.isdisjoint([name, path]):
            images.append({name: path} if name else path)
    return images


def _plan_save(
    result: Result,
    directory: Path,
    suffix: str,
    extra_maps: Sequence[str],
    measure: MeasuredImages,
    report: bool,
    old_files: Sequence[str],
) -> _SavePlan:
    """Select the maps, images and files to write. `old_files` are the last save's."""
    scan = result.segmentation.scan
    default_maps = result.map_provider.list_maps_to_save(result)
    map_names = list(dict.fromkeys([*default_maps, *extra_maps]))
    for name in map_names:
        result.raster(name)  # raises for an unknown or unavailable map
    input_priors = scan.priors if result.model.pipeline.find_stage(UserPriors) else ()
    priors = {f"priors/prior {i}": prior for i, prior in enumerate(input_priors, 1)}
    redo_entries, redo_drawings = export_redo_stack(result)
    drawings = {**redo_drawings, **scan.drawings}
    sparse = {n: d.runs for n, d in drawings.items() if isinstance(d, SparseLabels)}
    dense_names = tuple(name for name in drawings if name not in sparse)
    images = priors | {f"drawings/{name}": drawings[name] for name in dense_names}
    if result.segmentation.edited_scan.mask is not scan.mask:
        images[_UNEDITED_MASK] = _get_unedited_mask(result)
    if scan.mask.is_saved:  # never read back, so the user may change or delete it
        default_path = directory / f"{MASK_NAMES[0]}{suffix}"
        is_user_file = (
            os.path.lexists(default_path) and default_path.name not in old_files
        )
        images[MASK_NAMES[is_user_file]] = _get_unedited_mask(result)
    filenames = [
        *(name + suffix for name in map_names),
        *RESERVED_FILENAMES,
        *COLOR_TABLE_FILENAMES,
        *(name + suffix for name in images),
        *[REPORT_FILENAME] * report,
        *[STRUCTURES_FILENAME] * result.has_structures,
        *[LESIONS_FILENAME] * result.has_lesions,
        *[EDITS_FILENAME] * bool(sparse),
    ]
    return _SavePlan(
        suffix=suffix,
        map_names=map_names,
        images=images,
        prior_paths=tuple(priors),
        dense_drawing_names=dense_names,
        sparse_drawings=sparse,
        redo_entries=redo_entries,
        measure=measure,
        report=report,
        filenames=filenames,
    )


def _get_unedited_mask(result: Result) -> Source:
    """Return the mask of `result` before any edit added or removed voxels."""
    scan = result.segmentation.scan
    if not result.has_sources:
        assert scan.mask.region is not None
        return scan.mask.region
    return maps.make_mask_map(Segmentation(scan, replace(result.model, steps=())))


def _write_atomically(
    result: Result,
    plan: _SavePlan,
    directory: Path,
    directory_id: str,
    old_files: Sequence[str],
    overwrite: bool,
) -> None:
    """Write `plan` to a staging directory, then replace `old_files` with its files."""
    inputs = [*result.inputs, *(path for _, path in iter_image_files(plan.measure))]
    replaced = dict.fromkeys([*plan.filenames, *old_files])
    zarr_members = [  # listing them preserves the user's files in the same stores
        f"{name}/{member.name}"
        for name in old_files
        if name.endswith(".zarr")
        for member in list_zarr_members(directory / name)
    ]
    with (
        lock_output_directory(directory, replaced, overwrite=overwrite, inputs=inputs),
        stage_directory(directory, [*replaced, *zarr_members]) as staging,
    ):
        checksums = _write_files(result, plan, staging)
        record = _build_record(
            result, plan, checksums, staging, directory, directory_id
        )
        write_document(staging / RECORD_FILENAME, record)
        revision = read_revision(staging)
        # Other programs ignore the lock, and may have written during this save.
        result.revisions.check_revision(directory, directory_id)
    result.revisions.set_revision(directory, directory_id, revision)


def _write_files(result: Result, plan: _SavePlan, staging: Path) -> SourceChecksums:
    """Write all files but the record to `staging`; return the images' checksums."""
    output = run_save_pass(result, staging / f"typicality{plan.suffix}", staging.parent)
    result, grid = output.result, result.volume.grid
    intensities = result.measure_intensities(plan.measure)
    for name, table in result.cache.saved_intensities.items():
        intensities.setdefault(name, table)  # its image is no longer available
    # Connected-component labelling for the tables is single-threaded.
    with run_concurrently(partial(write_tables, result, intensities, staging)):
        for name in plan.map_names:
            array = output.maps.pop(name, result.raster(name))
            if array is not None:
                is_label_map = get_map_spec(name).is_label_map
                write_image(staging / f"{name}{plan.suffix}", array, grid, is_label_map)
        for name, image in plan.images.items():
            array = convert_source(image, np.uint8) if image.dtype == bool else image
            write_image(
                staging / f"{name}{plan.suffix}", array, grid, name in MASK_NAMES
            )
    if plan.sparse_drawings:
        np.savez_compressed(staging / EDITS_FILENAME, **plan.sparse_drawings)
    write_document(staging / "model.json", result.model)
    if plan.report:
        from ..report.page import write_report

        write_report(result, staging / REPORT_FILENAME, intensities)
    return output.checksums


def _build_record(
    result: Result,
    plan: _SavePlan,
    checksums: SourceChecksums,
    staging: Path,
    directory: Path,
    directory_id: str,
) -> ResultRecord:
    """Describe the files in `staging`, which are about to move to `directory`."""
    volume, scan = result.volume, result.segmentation.scan
    record = ResultRecord(
        suffix=plan.suffix,
        files=tuple(plan.filenames),
        folder=str(directory.resolve()),
        directory_id=directory_id,
        series=tuple(volume.series.items()),
        sources=tuple(map(str, volume.files)),
        channels=volume.names,
        dtypes=tuple(
            np.dtype(c.dtype).name for c in volume.unaligned.channels.values()
        ),
        fingerprint=checksums.fingerprint,
        digest=checksums.digest,
        measured=tuple((n, str(path)) for n, path in iter_image_files(plan.measure)),
        labels_checksum=compute_crc32(staging / f"labels{plan.suffix}"),
        shape=volume.grid.shape,
        affine=volume.grid.affine,
        orientation=volume.grid.orientation,
        mask=scan.mask.description,
        scaling=scan.scaling,
        bias=scan.bias,
        estimates=scan.estimates,
        mask_file=_UNEDITED_MASK if _UNEDITED_MASK in plan.images else None,
        priors=plan.prior_paths,
        drawings=plan.dense_drawing_names,
        edits=tuple(plan.sparse_drawings),
        notes=result.notes,
        trace=result.trace,
        thresholds=result.thresholds,
        marks=result.marks,
        history=result.history,
        redo=tuple(plan.redo_entries),
        subject=result.subject or infer_subject_name(volume),
    )
    return replace(record, state_digest=compute_state_digest(record, staging))
