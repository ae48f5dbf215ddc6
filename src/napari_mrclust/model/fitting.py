"""Run a method on a sample, and number the classes that it finds."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ..algorithms import methods
from ..algorithms.method import Fit, Method
from ..algorithms.points import Points
from ..core.errors import InputError
from ..core.limits import MAX_CLASSES, MAX_LABEL
from ..core.raster import Source
from ..core.regions import Shape
from ..core.volume import quote_names
from ..preprocess.sample import sample_mask
from ..preprocess.scan import Scan
from ..preprocess.stages.supervoxels import get_supervoxel_features
from .step import Class, ClassTable


def as_method(method: Any) -> Method:
    """Return a `Method` instance, given one, its class or its name."""
    if isinstance(method, str) and (kind := methods().get(method)):
        return kind()
    if isinstance(method, type) and issubclass(method, Method):
        return method()
    if not isinstance(method, Method):
        raise InputError(
            f"{method!r} is not a method; choose from {quote_names(methods())}."
        )
    return method


def sample_painted_points(
    scan: Scan, strokes: Source, seed: int, block: Shape
) -> Points:
    """Sample the masked voxels where `strokes` is non-zero, labelled by its values."""
    extras = [strokes] if scan.supervoxels is None else [scan.supervoxels, strokes]
    voxels = sample_mask(
        scan.volume, scan.mask, seed, block=block, extras=extras, painted=True
    )
    if not len(voxels):
        raise InputError("No voxel inside the mask is painted.")
    points = scan.to_points(voxels, painted=True)
    if scan.supervoxels is not None:
        x = get_supervoxel_features(scan).take(voxels.get_extras(2)[0][0], axis=1)
        points = replace(points, x=x)
    assert points.labels is not None
    labels = np.unique(points.labels)
    check_labels(labels, "The painted labels")
    return replace(points, labels=points.labels.astype(np.int64))


def check_labels(labels: np.ndarray, description: str) -> None:
    """Raise unless the unique non-zero `labels` are valid class numbers."""
    if len(labels) > MAX_CLASSES or any(
        not 0 < v <= MAX_LABEL or v != int(v) for v in labels.tolist()
    ):
        raise InputError(
            f"{description} should be at most {MAX_CLASSES} whole numbers from 1 to "
            f"{MAX_LABEL}, but there are {len(labels)} from {labels.min():g} to "
            f"{labels.max():g}."
        )


def fit_classes(
    method: Method, points: Points, seed: int, reserved_labels: Collection[int] = ()
) -> tuple[Fit, ClassTable]:
    """Fit `method` to `points`, and sort the rule's rows by label. Painted classes keep
    their labels. The others are numbered by ascending centre, skipping
    `reserved_labels`.
    """
    fit = method.fit(points, np.random.default_rng(seed))
    rule = fit.rule
    centers = rule.centers.reshape(len(rule.centers), -1, points.block).mean(axis=2)
    labels = list(fit.labels or _match_prototype_labels(fit, points.painted))
    unused_labels = (
        label
        for label in count(1)
        if label not in reserved_labels and label not in labels
    )
    for row in np.lexsort(centers.T[::-1]):
        labels[row] = labels[row] or next(unused_labels)
    order = np.argsort(labels)
    rule = rule.take(order)
    index = rule.assign(np.ascontiguousarray(points.x[:, :: len(points) // 20_000 + 1]))
    fractions = [np.count_nonzero(index == k) / len(index) for k in range(len(order))]
    table = tuple(
        Class.from_label(labels[row], centers[row], share, fit.names.get(row))
        for row, share in zip(order, fractions, strict=True)
    )
    return replace(fit, rule=rule, labels=None, names={}), table


def _match_prototype_labels(fit: Fit, painted: Points | None) -> Sequence[int]:
    """Return, for each class, the painted label that best matches it, or 0."""
    class_labels = np.zeros(len(fit.rule.centers), int)
    if painted is not None:
        from scipy.optimize import linear_sum_assignment

        labels, index = np.unique(np.asarray(painted.labels), return_inverse=True)
        votes = np.zeros((len(class_labels), len(labels)))
        np.add.at(votes, (fit.rule.assign(painted.x), index), 1)
        rows, columns = linear_sum_assignment(votes / votes.sum(axis=0), maximize=True)
        class_labels[rows] = labels[columns]
    return class_labels.tolist()
