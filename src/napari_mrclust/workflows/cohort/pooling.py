"""The model that all subjects share: pooled sampling, fitting, sweep and storage."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, Self

import numpy as np

from ...algorithms.method import Method
from ...algorithms.points import Points
from ...core.aliases import LabelsLike
from ...core.errors import InputError
from ...core.image_roles import find_quantitative_channels
from ...core.matching import find_channel_indices
from ...core.records import to_json
from ...core.volume import quote_names
from ...engine.tasks import run_jobs
from ...io.tables import write_csv
from ...metrics.overlap import compute_adjusted_rand
from ...metrics.validity import compute_validity_indices
from ...model.assign import Context
from ...model.fitting import fit_classes
from ...model.model import Model
from ...model.options import ClusterOptions
from ...preprocess.pipeline import Pipeline
from ...preprocess.scaling import Scaling
from ...preprocess.stages.matching import (
    Reference,
    defer_fitted_reference,
    defer_reference_medians,
    find_unit_mismatch,
    restore_fitted_channels,
)
from ...preprocess.stages.normalization import estimate_scaling
from ...results.storage.serialization import load_model, write_document
from ...subjects.subject import Subject
from ..preparation import build_context, build_pipeline, sample_points
from ..sweep import vary_class_count
from .integrity import digest_files, digest_values
from .manifest import MODEL, SWEEP
from .processor import (
    SubjectProcessor,
    call_catching_errors,
    get_custom_options,
    get_parameter_defaults,
)

_POOL_OBJECT_COUNT = 200_000
"""Number of objects sampled from the whole cohort, split equally among subjects."""
_MIN_OBJECTS_PER_SUBJECT = 20
"""Lower bound on a subject's quota of objects, in very large cohorts."""

_DEFAULT_CLASS_COUNTS = range(2, 9)
"""The class counts that a sweep scores by default."""
_BOOTSTRAP_COUNT = 20
"""Number of bootstrap resamples of the subjects, for each class count."""
_SWEEP_OBJECT_COUNT = 4000
"""Number of objects in each fit of a sweep, from all subjects together.

Stability depends more on which subjects are included than on the sample size.
"""


@dataclass(frozen=True)
class PoolingSettings:
    """The settings of a pooled fit.

    Attributes
    ----------
    mask_labels, adapt, quantitative
        As for `apply`.
    sweep
        The class counts to score; None for the default ones.
    """

    method: Method
    cluster: ClusterOptions
    mask_labels: LabelsLike | None = None
    adapt: bool = True
    quantitative: Sequence[str] | None = None
    sweep: Sequence[int] | None = None

    @classmethod
    def from_options(cls, method: Method, options: Mapping[str, Any]) -> Self:
        """Split the `options` of `batch` into `ClusterOptions` and the other fields."""
        names = ClusterOptions.get_names()
        cluster_options = {k: v for k, v in options.items() if k in names}
        other_options = {k: v for k, v in options.items() if k not in names}
        return cls(
            method, ClusterOptions.from_arguments(cluster_options), **other_options
        )

    @classmethod
    def get_defaults(cls) -> dict[str, object]:
        """Return the default of each option that `from_options` accepts."""
        return get_parameter_defaults(ClusterOptions) | get_parameter_defaults(cls)

    @property
    def context(self) -> Context:
        return build_context(self.cluster)


@dataclass(frozen=True, eq=False)
class _SubjectSample:
    """One scan's sampled objects `x`, as (feature, object) under its `scaling`."""

    x: np.ndarray
    scaling: Scaling
    medians: np.ndarray
    reference: Reference | None
    pipeline: Pipeline


def _find_majority_channels(
    subjects: Sequence[Subject], grid: str | None
) -> tuple[str, ...]:
    """Return the channel names that most `subjects` have; empty if none opens."""

    def get_channel_set(subject: Subject) -> frozenset[str]:
        names = subject.volume.names if subject.volume else subject.files
        return frozenset(name.casefold() for name in names)

    counts = Counter(get_channel_set(s) for s in subjects if not s.error)
    for subject in sorted(
        subjects, key=lambda s: (-counts[get_channel_set(s)], -len(get_channel_set(s)))
    ):
        with suppress(InputError):
            return subject.open_volume(grid=grid).names
    return ()


@dataclass(frozen=True, eq=False)
class Pool:
    """The sampled objects of all subjects, in one feature space.

    Attributes
    ----------
    subject_features
        One (feature, object) array for each subject.
    model_fields
        The `Model` fields that map a scan into that feature space.
    """

    settings: PoolingSettings
    subject_features: list[np.ndarray]
    model_fields: dict[str, Any]

    def fit(self) -> Model:
        """Fit the cohort's model to the pooled objects."""
        settings, context = self.settings, self.settings.context
        # Weight the subjects equally, although a small mask yields fewer objects.
        max_object_count = max(x.shape[1] for x in self.subject_features)
        weights = [
            np.full(n := x.shape[1], max_object_count / n, np.float32)
            for x in self.subject_features
        ]
        points = Points(
            np.hstack(self.subject_features), np.hstack(weights), prod(context.block)
        )
        fit, classes = fit_classes(settings.method, points, settings.cluster.seed)
        note = f"The model was fitted on {len(self.subject_features)} pooled scans."
        return Model(
            method=settings.method,
            seed=settings.cluster.seed,
            context=context,
            fit=replace(fit, notes=(*fit.notes, note)),
            fitted=classes,
            **self.model_fields,
        )


def sample_pool(
    subjects: Sequence[Subject],
    settings: PoolingSettings,
    channels: Sequence[str],
    grid: str | None,
    jobs: int | None,
) -> Pool:
    """Sample all readable `subjects` equally, and match their intensities.

    The target of the matching is the subject whose reference medians are closest to the
    cohort's. Subjects with other units or other usable channels are excluded.
    """
    channels = tuple(channels) or _find_majority_channels(subjects, grid)
    quantitative = settings.quantitative
    if quantitative is None:
        quantitative = find_quantitative_channels(channels)
    quantitative_indices = (
        find_channel_indices(channels, quantitative) if channels else ()
    )
    subjects = [subject for subject in subjects if not subject.error] or subjects
    objects_per_subject = max(
        _POOL_OBJECT_COUNT // len(subjects), _MIN_OBJECTS_PER_SUBJECT
    )
    sample_subject = partial(
        call_catching_errors,
        partial(_sample_subject, settings, channels, grid, objects_per_subject),
    )
    outcomes = dict(run_jobs(sample_subject, subjects, "Sampling subjects", jobs))
    samples_by_index = {
        i: a for i, a in sorted(outcomes.items()) if isinstance(a, _SubjectSample)
    }
    samples = list(samples_by_index.values())
    if not samples:
        raise InputError(
            f"No subject can be pooled. For '{subjects[0].name}': {outcomes[0]}"
        )
    if excluded := _find_unit_outliers(
        samples_by_index, channels, quantitative_indices
    ):
        # Sample again, since the quota depends on the subject count. `apply` then
        # fails the excluded subjects, with the units as the cause.
        remaining = [s for index, s in enumerate(subjects) if index not in excluded]
        return sample_pool(remaining, settings, channels, grid, jobs)
    used_channels = Counter(s.scaling.used for s in samples).most_common(1)[0][0]
    samples = [sample for sample in samples if sample.scaling.used == used_channels]
    with_reference = [sample for sample in samples if sample.reference is not None]
    if 2 * len(with_reference) <= len(samples):
        samples = [replace(sample, reference=None) for sample in samples]
    elif settings.adapt:
        samples = with_reference
    medians = np.array([sample.medians[0] for sample in samples])
    typical = samples[np.abs(medians - np.median(medians, 0)).sum(axis=1).argmin()]
    unmatched_channels = (
        quantitative_indices if settings.adapt else range(len(channels))
    )
    scalings = [
        restore_fitted_channels(
            unmatched_channels, _match_scaling(sample, typical), typical.scaling
        )
        for sample in samples
    ]
    subject_features = [
        _rescale_features(s.x, s.scaling, target)
        for s, target in zip(samples, scalings, strict=True)
    ]
    scaling = typical.scaling
    if typical.reference is not None:
        scaling = _fit_pool_scaling(subject_features, scaling)
        subject_features = [
            _rescale_features(x, typical.scaling, scaling) for x in subject_features
        ]
    model_fields = {
        "channels": channels,
        "pipeline": typical.pipeline,
        "scaling": scaling,
        "reference_medians": _rescale_features(
            typical.medians.T, typical.scaling, scaling
        ).T,
        "reference": typical.reference,
        "quantitative": tuple(channels[c] for c in quantitative_indices),
    }
    return Pool(settings, subject_features, model_fields)


def _find_unit_outliers(
    samples: dict[int, _SubjectSample],
    channels: Sequence[str],
    quantitative: Sequence[int],
) -> set[int]:
    """Return the keys of `samples` whose units differ from the majority's."""
    medians = {key: s.scaling.to_input(s.medians) for key, s in samples.items()}
    # Use an observed value, since the mean of values in two units is in neither.
    expected = np.quantile(list(medians.values()), 0.5, axis=0, method="higher")
    outliers = {
        key
        for key, actual in medians.items()
        if find_unit_mismatch(channels, quantitative, actual, expected)
    }
    if len(outliers) == len(samples):
        names = quote_names([channels[index] for index in quantitative])
        raise InputError(f"The units of {names} differ between subjects; convert them.")
    return outliers


def _sample_subject(
    settings: PoolingSettings,
    channels: Sequence[str],
    grid: str | None,
    max_count: int,
    subject: Subject,
) -> _SubjectSample:
    """Preprocess `subject` and return at most `max_count` objects, in random order."""
    volume = subject.select_channels(channels).open_volume(channels, grid)
    regions: dict[str, Any] = {"mask": "auto", **subject.regions}
    options = settings.cluster
    if options.align == "auto":
        options = replace(options, align="detect")
    pipeline = build_pipeline(
        settings.method, options, regions["mask"], settings.mask_labels
    )
    prepared = pipeline.run(volume, options.seed, **regions)
    points = sample_points(prepared, settings.context)
    indices = np.random.default_rng(options.seed).permutation(len(points))[:max_count]
    return _SubjectSample(
        points.x.take(indices, axis=1),
        prepared.scan.scaling,
        defer_reference_medians(prepared).value,
        defer_fitted_reference(prepared).value,
        pipeline,
    )


def _match_scaling(sample: _SubjectSample, target: _SubjectSample) -> Scaling:
    """Return the scaling that `apply` gives `sample` under a model of `target`."""
    if target.reference is not None and sample.reference is not None:
        return target.reference.transfer_scaling(target.scaling, sample.reference)
    scaling, medians, target_medians = (
        sample.scaling,
        sample.medians[0],
        target.medians[0],
    )
    gain = np.divide(
        medians,
        target_medians,
        np.ones(len(medians)),
        where=medians * target_medians > 0,
    )
    return replace(scaling, scale=scaling.scale * gain[list(scaling.feature_of)])


def _fit_pool_scaling(subject_features: list[np.ndarray], scaling: Scaling) -> Scaling:
    """Refit `scaling` to the whole pool, whose range is wider than one region's."""
    rows = np.hstack([x.reshape(len(scaling.used), -1) for x in subject_features])
    pool_scaling = estimate_scaling(scaling.to_input(rows.T).T, scaling.mode)
    return pool_scaling if pool_scaling.used == scaling.used else scaling


def _rescale_features(
    features: np.ndarray, source: Scaling, target: Scaling
) -> np.ndarray:
    """Convert `features` from the scaling `source` to the scaling `target`."""
    used = list(target.used)
    gain = source.scale[used] / target.scale[used]
    shift = (source.offset - target.offset)[used] / target.scale[used]
    rescaled = features.reshape(len(used), -1) * gain[:, None] + shift[:, None]
    return rescaled.reshape(features.shape).astype(features.dtype)


def _get_sweep_methods(
    method: Method, class_counts: Iterable[int] | None
) -> dict[int, Method]:
    """Return `method` for each of `class_counts`; by default 2 to 8 and its own."""
    method_count = getattr(method, "n_clusters", None)
    if class_counts is None:
        return (
            vary_class_count(method, {*_DEFAULT_CLASS_COUNTS, method_count})
            if method_count
            else {}
        )
    is_empty = isinstance(class_counts, Collection) and not any(
        True for _ in class_counts
    )
    return {} if is_empty else vary_class_count(method, class_counts)


def _sweep_class_counts(pool: Pool, methods: dict[int, Method]) -> dict[str, Any]:
    """Return the columns of ``sweep.csv``: stability and validity by class count.

    Stability is the adjusted Rand index between the cohort's classes and those fitted
    on subjects resampled with replacement: its mean and 10th percentile.
    """
    rng = np.random.default_rng(pool.settings.cluster.seed)
    objects_per_subject = np.clip(
        _SWEEP_OBJECT_COUNT // len(pool.subject_features),
        1,
        max(p.shape[1] for p in pool.subject_features),
    )
    # Each subject's objects are shuffled, so the first ones are a random sample.
    features = np.stack(
        [
            p[:, np.arange(objects_per_subject) % p.shape[1]]
            for p in pool.subject_features
        ],
        axis=1,
    )
    resampled_indices = rng.integers(
        len(pool.subject_features), size=(_BOOTSTRAP_COUNT, len(pool.subject_features))
    )
    block_voxels = prod(pool.settings.context.block)
    score_method = partial(
        _score_class_count,
        features,
        resampled_indices,
        block_voxels,
        pool.settings.cluster.seed,
    )
    rows = dict(
        run_jobs(score_method, list(methods.values()), "Trying class counts", None)
    )
    rows_by_count = {
        n: rows[i] for i, n in enumerate(methods) if isinstance(rows[i], dict)
    }
    names = dict.fromkeys(name for row in rows_by_count.values() for name in row)
    return {"classes": list(rows_by_count)} | {
        name: [row[name] for row in rows_by_count.values()] for name in names
    }


def _score_class_count(
    features: np.ndarray,
    resampled_indices: np.ndarray,
    block_voxels: int,
    seed: int,
    method: Method,
) -> dict[str, float] | None:
    """Return the sweep row of `method`, or None if it cannot be fitted.

    `features` is (feature, subject, object). Each row of `resampled_indices` holds the
    subjects of one bootstrap resample.
    """
    points = Points.from_array(features.reshape(len(features), -1), block_voxels)
    try:
        rule = method.fit(points, np.random.default_rng(seed)).rule
    except InputError:  # too few distinct values
        return None
    classes, rand_indices = rule.assign(points.x), []
    for resample_index, subject_indices in enumerate(
        resampled_indices if features.shape[1] > 1 else ()
    ):
        resampled_points = Points.from_array(
            features[:, subject_indices].reshape(len(features), -1), block_voxels
        )
        try:
            resampled_rule = method.fit(
                resampled_points, np.random.default_rng([seed, resample_index])
            ).rule
        except InputError:
            rand_indices.append(0.0)
            continue
        contingency = np.zeros((len(rule.centers), len(resampled_rule.centers)))
        np.add.at(contingency, (classes, resampled_rule.assign(points.x)), 1)
        rand_indices.append(compute_adjusted_rand(contingency))
    return {
        "stability": float(np.mean(rand_indices or np.nan)),
        "stability p10": float(np.quantile(rand_indices or np.nan, 0.1)),
        **compute_validity_indices(points, rule),
    }


def store_model(processor: SubjectProcessor, model: Model) -> SubjectProcessor:
    """Write `model` to ``model.json``, and return a processor that applies it."""
    path, is_stored = processor.manifest.output_directory / MODEL, False
    with suppress(InputError):  # an equal file stays: subjects' digests cover its text
        is_stored = to_json(load_model(path)) == to_json(model)
    if not is_stored:
        processor.manifest.write_entry(MODEL)
        write_document(path, model)
    processor.manifest.update_entry(MODEL)
    return replace(
        processor,
        method_or_model=model,
        serialized_model=json.loads(path.read_bytes())["model"],
    )


class PooledFit:
    """Fits a processor's method on all subjects, or reuses the stored model."""

    def __init__(
        self, processor: SubjectProcessor, subjects: Sequence[Subject], jobs: int | None
    ) -> None:
        assert isinstance(processor.method_or_model, Method)
        self._processor, self._subjects, self._jobs = processor, subjects, jobs
        self.settings = PoolingSettings.from_options(
            processor.method_or_model, processor.options
        )
        self._sweep_methods = _get_sweep_methods(
            processor.method_or_model, self.settings.sweep
        )
        options = get_custom_options(
            {**processor.options, "sweep": None}, PoolingSettings.get_defaults()
        )
        self.settings_digest = digest_values(
            processor.method_or_model, options, processor.channels, processor.grid
        )

    def load_processor(self) -> SubjectProcessor | None:
        """Return a processor for the stored model; None if its settings differ."""
        manifest = self._processor.manifest
        entry = manifest.read_entry(MODEL)
        try:
            model = load_model(manifest.output_directory / MODEL)
        except InputError:
            return None
        if to_json(model.method) != to_json(self.settings.method):
            return None
        if entry.get("settings_digest") != self.settings_digest:
            return None
        return self._make_processor(model)

    def has_fitted_subject(self) -> bool:
        """Whether any subject has files that the stored model was fitted on."""
        fitted = self._processor.manifest.read_entry(MODEL).get("file_digests", ())
        return any(digest_files(s.files, s.regions) in fitted for s in self._subjects)

    def keep_model(self) -> None:
        """Keep the stored model, and redo the sweep if its class counts changed."""
        manifest, counts = self._processor.manifest, sorted(self._sweep_methods)
        if manifest.read_entry(MODEL).get("sweep", counts) != counts:
            self._write_sweep(self._sample_pool())
        manifest.update_entry(MODEL, sweep=counts)

    def fit_model(self) -> SubjectProcessor:
        """Fit and store the model, and return a processor that applies it."""
        pool = self._sample_pool()
        model = pool.fit()
        self._write_sweep(pool)
        processor = self._make_processor(model)
        digests = {digest_files(s.files, s.regions) for s in self._subjects} - {""}
        processor.manifest.write_entry(
            MODEL,
            settings_digest=self.settings_digest,
            sweep=sorted(self._sweep_methods),
            file_digests=sorted(digests),
        )
        return processor

    def _sample_pool(self) -> Pool:
        processor = self._processor
        return sample_pool(
            self._subjects,
            self.settings,
            processor.channels,
            processor.grid,
            self._jobs,
        )

    def _write_sweep(self, pool: Pool) -> None:
        manifest = self._processor.manifest
        manifest.remove_file(SWEEP)
        if self._sweep_methods:
            manifest.write_entry(SWEEP)
            write_csv(
                manifest.output_directory / SWEEP,
                _sweep_class_counts(pool, self._sweep_methods),
            )

    def _make_processor(self, model: Model) -> SubjectProcessor:
        settings = self.settings
        options = {"adapt": bool(settings.adapt), "mask_labels": settings.mask_labels}
        return store_model(replace(self._processor, options=options), model)
