"""Run a method, the tissue segmentation or a model on a whole cohort."""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import __version__
from ...algorithms.method import Method
from ...core.aliases import PathLike
from ...core.errors import InputError
from ...core.volume import quote_names
from ...engine.tasks import run_jobs
from ...io.images import WRITE_SUFFIXES
from ...io.writing import lock_output_directory
from ...model.fitting import as_method
from ...model.maps import MAP_SPECS
from ...model.model import Model
from ...model.options import check_sensitivity
from ...preprocess.pipeline import MASK_NAMES
from ...results.result import Result
from ...results.storage.loading import is_saved_result
from ...results.storage.serialization import load_model
from ...subjects.discovery import RegionsLike, SubjectsLike, find_subjects
from ...subjects.subject import REGION_ROLES, Subject
from .derivatives import register_bids_input
from .manifest import BATCH_FILES, INDEX, MODEL, SWEEP, assign_aliases
from .migration import migrate_pooled_model, migrate_subject, open_manifest
from .output import read_summary, write_index, write_table
from .pooling import PooledFit, PoolingSettings, store_model
from .processor import (
    ResumeState,
    SubjectProcessor,
    call_catching_errors,
    get_parameter_defaults,
)
from .rows import Row
from .table import SubjectSummary, build_file_columns

if TYPE_CHECKING:
    import pandas as pd

_TABLE_WRITE_INTERVAL_SECONDS = 5.0
"""Minimum time between rewrites of ``cohort.csv`` while subjects are processed."""
_PER_SCAN_PARAMETERS = (*REGION_ROLES, "strokes", "priors")
"""Workflow parameters that hold an image of one scan, and so are no batch options."""


def batch(
    subjects: SubjectsLike,
    method: Method | Model | Result | PathLike,
    output: PathLike,
    *,
    pooled: bool = False,
    refit: bool = False,
    jobs: int | None = None,
    mask: RegionsLike = None,
    reference_region: RegionsLike = None,
    lesion_mask: RegionsLike = None,
    channels: Sequence[str] | None = None,
    measure: Sequence[str] = (),
    grid: str | None = None,
    maps: Sequence[str] = (),
    format: str = "nii.gz",
    report: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Save a result for every subject, and one table of them all.

    A subject that fails does not stop the others. Calling it again resumes: only
    subjects that are unfinished, or whose voxels or settings changed, are done.

    Parameters
    ----------
    subjects
        A BIDS dataset, a directory with one subdirectory per subject, or a CSV file
        with a ``subject`` column and one column per channel. Or a list of subjects'
        directories, or a dict from name to a directory, files, arrays or a `Volume`.
    method
        A method or its name; ``"tissues"``; or a model, a result or the path of
        either, to apply without fitting.
    output
        Gets ``cohort.csv``, ``index.html`` and a directory per subject; also
        ``model.json``, if there is one model for all.
    pooled
        Fit one model on all subjects, so that class numbers mean the same in each.
        Later calls keep that model, and apply it to subjects that were added.
    refit
        Fit the pooled model again, on the present subjects. Edited results are
        left as they are.
    jobs
        Subjects at a time. By default one per core, up to 8; on a dask cluster, one
        per worker thread.
    mask
        As for `cluster`; or a file name or pattern to look for in each subject's
        directory, in which ``{subject}`` is its name; or a dict by subject.
    reference_region
        With one model for all: tissue that is similar in all subjects, on which
        intensities are matched. It is specified as `mask` is.
    lesion_mask
        With ``"tissues"``: each subject's known lesions, specified as `mask` is.
    measure
        Images, such as ADC, that are measured in each class but not clustered.
    channels, grid
        As for `load`, but matched by name as `apply` matches them.
    maps, format, report
        As for `Result.save`.
    overwrite
        Recompute every subject, and replace results that no batch made.
    dry_run
        Write nothing, and return a table of each subject's files.
    **options
        For `cluster`, `segment_tissues` or `apply`, such as ``mask_labels``. A pooled
        fit takes ``adapt`` and ``quantitative`` as `apply` does, and ``sweep``: the
        class counts to score in ``sweep.csv``, by default 2 to 8.

    Returns
    -------
    pandas.DataFrame
        The table. ``status`` is "done" or "failed", with the cause in ``error``.

    Notes
    -----
    If subjects or channels are not found as you expect, look at ``dry_run=True``, or
    list the files in a CSV file.

    Examples
    --------
    >>> mr.batch("study", "kmeans", "out", dry_run=True)
    >>> table = mr.batch("study", "kmeans", "out", mask="brain.nii.gz", pooled=True)
    >>> table[["subject", "status", "Class 1 mL"]]
    """
    import pandas as pd

    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise InputError(f"jobs must be a positive integer, got {jobs!r}.")
    if refit and not pooled:
        raise InputError("refit=True (--refit) needs pooled=True (--pooled).")
    manifest = open_manifest(Path(output).expanduser().absolute())
    save_options = {
        "maps": _as_name_tuple(maps),
        "format": format,
        "report": bool(report),
    }
    processor = SubjectProcessor(
        _resolve_method(method),
        options,
        _as_name_tuple(channels),
        grid,
        save_options,
        manifest,
        overwrite,
    )
    _check_settings(processor, pooled)
    if reference_region is not None and not (
        pooled or isinstance(processor.method_or_model, Model)
    ):
        raise InputError("reference_region requires pooled=True or a saved model.")
    if lesion_mask is not None and processor.method_or_model is not None:
        raise InputError("lesion_mask requires the method 'tissues'.")
    if "sensitivity" in options:
        check_sensitivity(options["sensitivity"])
    accepts_mask = isinstance(processor.method_or_model, Method) or (
        isinstance(processor.method_or_model, Model)
        and processor.method_or_model.mask == "given"
    )
    cohort_subjects = find_subjects(
        subjects,
        mask,
        manifest.output_directory,
        processor.required_channels,
        reference_region,
        _as_name_tuple(measure),
        lesion_mask,
        # A dry run lists the unused masks of a directory, so that one can be chosen.
        expects_mask=accepts_mask and not dry_run,
        builtin_masks=MASK_NAMES,
        is_saved_result=is_saved_result,
    )
    cohort_subjects = [processor.select_files(subject) for subject in cohort_subjects]
    if dry_run:
        return pd.DataFrame(build_file_columns(cohort_subjects))
    # A model file is not protected: it may be in the output directory, and is
    # unchanged.
    input_paths = [Path(subjects)] if isinstance(subjects, str | os.PathLike) else []
    with lock_output_directory(
        manifest.output_directory, BATCH_FILES, overwrite=True, inputs=input_paths
    ):
        for name in BATCH_FILES:
            manifest.check_replaceable(name, overwrite)
        processor, is_model_reused = (
            _assign_directory_aliases(processor, cohort_subjects),
            False,
        )
        if pooled:
            processor, states, is_model_reused = _prepare_pooled_processor(
                processor, cohort_subjects, refit, jobs
            )
            cohort_subjects = [
                processor.select_files(subject) for subject in cohort_subjects
            ]
        else:
            if isinstance(processor.method_or_model, Model):
                processor = store_model(processor, processor.method_or_model)
            else:
                manifest.remove_file(MODEL)
            manifest.remove_file(SWEEP)
            states = _read_states(processor, cohort_subjects, jobs)
        register_bids_input(manifest.output_directory, subjects, cohort_subjects)
        states = _select_reusable(processor, cohort_subjects, states)
        processor = replace(processor, reusable_names=frozenset(states))
        columns = _process_subjects(processor, cohort_subjects, states, jobs)
    table = pd.DataFrame(columns).astype({"voxels": "Int64"})
    table.attrs.update(resumed=len(states), is_model_reused=is_model_reused)
    return table


def _check_settings(processor: SubjectProcessor, pooled: bool) -> None:
    """Raise `InputError` for a setting with which every subject would fail."""
    if pooled and not isinstance(processor.method_or_model, Method):
        raise InputError(
            "Only a method can be pooled: with 'tissues' or a saved model, each label "
            "already has the same meaning in all subjects."
        )
    defaults = (
        PoolingSettings.get_defaults()
        if pooled
        else get_parameter_defaults(processor.workflow)
    )
    option_names = [n for n in defaults if n not in ("method", *_PER_SCAN_PARAMETERS)]
    format_name = processor.save_options["format"].lstrip(".").lower()
    for setting, requested_names, choices in (
        ("option", processor.options, option_names),
        ("map", processor.save_options["maps"], list(MAP_SPECS)),
        ("format", [format_name], [suffix[1:] for suffix in WRITE_SUFFIXES]),
    ):
        for name in requested_names:
            if name not in choices:
                raise InputError(
                    f"This batch has no {setting} '{name}'; choose from "
                    f"{quote_names(choices)}."
                )


def _assign_directory_aliases(
    processor: SubjectProcessor, subjects: list[Subject]
) -> SubjectProcessor:
    """Return `processor` with aliases for the `subjects` that need one."""
    paths = {
        s.name: [*s.files.values()] or [*filter(None, [s.directory])] for s in subjects
    }
    aliases = assign_aliases(processor.manifest, paths)
    reserved = {alias for name, alias in aliases.items() if alias != name}
    for subject in subjects:
        if subject.directory_name.casefold() in reserved:
            raise InputError(
                f"The name '{subject.name}' is the alias of another subject in "
                f"'{processor.manifest.output_directory}'; rename that subject."
            )
    return replace(processor, aliases=aliases)


def _prepare_pooled_processor(
    processor: SubjectProcessor, subjects: list[Subject], refit: bool, jobs: int | None
) -> tuple[SubjectProcessor, dict[str, ResumeState], bool]:
    """Return the model's processor, the resume states, and whether it was reused.

    The stored model is reused unless `refit`, or none of its subjects remains, as when
    the output directory is used for another study or other masks.
    """
    fit = PooledFit(processor, subjects, jobs)
    if not (refit or processor.overwrite):
        migrate_pooled_model(processor.manifest, fit)
        if stored_processor := fit.load_processor():
            states = _read_states(stored_processor, subjects, jobs)
            if states or fit.has_fitted_subject():
                fit.keep_model()
                return stored_processor, states, True
    processor = fit.fit_model()
    return processor, _read_states(processor, subjects, jobs), False


def _read_states(
    processor: SubjectProcessor, subjects: list[Subject], jobs: int | None
) -> dict[str, ResumeState]:
    """Return the state of each subject whose earlier result is reusable, by name."""
    candidates = [
        processor.select_files(subject)
        for subject in subjects
        if processor.manifest.has_entry(processor.get_directory(subject).name)
    ]
    if processor.overwrite or not candidates:
        return {}
    read_state = partial(
        call_catching_errors, partial(_migrate_and_read_state, processor)
    )
    return {
        candidates[index].name: state
        for index, state in run_jobs(read_state, candidates, "Checking subjects", jobs)
        if isinstance(state, ResumeState) and state.is_reusable
    }


def _migrate_and_read_state(
    processor: SubjectProcessor, subject: Subject
) -> ResumeState:
    migrate_subject(processor, subject)
    return processor.read_state(subject)


def _select_reusable(
    processor: SubjectProcessor, subjects: list[Subject], states: dict[str, ResumeState]
) -> dict[str, ResumeState]:
    """Drop unreviewed brain results of other versions if any subject is pending.

    Versions differ in brain extraction and tissue segmentation, which would appear as a
    difference between subjects.
    """
    extracts_brain = processor.method_or_model is None or any(
        s.mask == "brain" for s in subjects if isinstance(s.mask, str)
    )
    if not extracts_brain or all(s.name in states or s.error for s in subjects):
        return states
    return {
        name: state
        for name, state in states.items()
        if state.is_reviewed or state.software_version == __version__
    }


def _process_subjects(
    processor: SubjectProcessor,
    subjects: list[Subject],
    states: dict[str, ResumeState],
    jobs: int | None,
) -> dict[str, Any]:
    """Process the `subjects` without a complete row; return the table's columns."""
    manifest, pathology = processor.manifest, bool(processor.options.get("pathology"))

    def make_summary(
        subject: Subject, outcome: Row | InputError | None
    ) -> SubjectSummary:
        is_done = isinstance(outcome, dict)
        error = "" if is_done else str(outcome or "")
        directory = processor.get_directory(subject)
        return read_summary(
            manifest, subject.name, directory.name, error, is_done, processor.aliases
        )

    summaries = [
        make_summary(s, states.get(s.name, ResumeState()).row) for s in subjects
    ]
    pending_indices = [i for i, summary in enumerate(summaries) if not summary.row]
    # Write the table first, so that a kill leaves no table or index of an earlier run.
    write_table(manifest, summaries, pathology)
    manifest.remove_file(INDEX)
    pending_subjects, last_write_time = (
        [subjects[i] for i in pending_indices],
        time.monotonic(),
    )
    try:
        with closing(
            run_jobs(
                partial(call_catching_errors, processor),
                pending_subjects,
                "Subjects",
                jobs,
            )
        ) as outcomes:
            for index, outcome in outcomes:
                summaries[pending_indices[index]] = make_summary(
                    pending_subjects[index], outcome
                )
                if time.monotonic() - last_write_time > _TABLE_WRITE_INTERVAL_SECONDS:
                    with suppress(InputError):  # Excel locks a file that it shows
                        write_table(manifest, summaries, pathology)
                    last_write_time = time.monotonic()
    finally:
        columns = write_table(manifest, summaries, pathology)
        write_index(manifest, summaries, columns)
    return columns


def _resolve_method(
    method: Method | Model | Result | PathLike,
) -> Method | Model | None:
    """Return the method or model that `method` denotes; None for "tissues"."""
    if isinstance(method, str) and method == "tissues":
        return None
    if isinstance(method, Model | Result):
        return method if isinstance(method, Model) else method.model
    if isinstance(method, os.PathLike) or (
        isinstance(method, str) and not method.isidentifier()
    ):
        return load_model(method)
    return as_method(method)


def _as_name_tuple(names: Sequence[str] | None) -> tuple[str, ...]:
    """Return `names` as a tuple; a string is one name."""
    return (names,) if isinstance(names, str) else tuple(names or ())
