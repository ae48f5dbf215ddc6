"""The learning algorithm for multivariate data analysis."""

from dataclasses import replace
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Interval

from ..core.errors import InputError
from ..core.limits import MAX_CLASSES, MAX_LABEL
from ..core.parameters import Help
from ..core.progress import report_progress
from .adequacy import Marginal, Norm, learn_prototypes
from .adequacy_rule import (
    LEARNED,
    NIC,
    PAINTED,
    AdequacyRule,
    compute_nic_terms,
    scale_descriptors,
)
from .initialization import compute_painted_means
from .method import Fit, Method
from .moments import compute_class_means
from .objects import (
    PAPER_OBJECTS,
    MaxClasses,
    MinClassFraction,
    ObjectCount,
    format_limit_note,
)
from .points import Points

_SUBSAMPLE_POINTS = 20_000
_CLIP_QUANTILE = 0.005
"""Fraction of values clipped at each end of a descriptor's range."""
_MIN_SIGMA = 1 / 255
_TARGET_MARGIN_NATS = 3.0
"""Median energy margin of the best class over the second, as in a Gaussian mixture."""


class LAMDA(Method, kind="lamda"):
    """Fuzzy adequacy to classes that are painted, or that arise as they are needed.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.LAMDA(), strokes="truth.nii.gz")
    """

    title = "LAMDA"
    rank = 130
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"marginal": "binomial", "reach": 0.0, "min_share": 0.0},
        "classic": {"marginal": "binomial", "exigency": 0.8},
    }

    mode: Annotated[
        Literal["auto", "supervised", "unsupervised", "supervised-then-unsupervised"],
        Help("How to learn. auto is supervised if there are painted labels."),
    ] = "auto"
    marginal: Annotated[
        Marginal, Help("How well a value suits a class.", label="Marginal adequacy")
    ] = "gaussian"
    norm: Annotated[Norm, Help("How the channels' adequacies are combined.")] = (
        "min-max"
    )
    exigency: Annotated[
        float,
        Interval(ge=0, le=1),
        Help("1 asks that all channels suit a class; 0 that one does."),
    ] = 1.0
    reject: Annotated[
        bool, Help("Put voxels that suit no class in a non-informative class.")
    ] = False
    max_classes: MaxClasses = 40
    min_share: MinClassFraction = 0.002
    reach: Annotated[
        float,
        Interval(ge=0, le=10),
        Help(
            "A Gaussian class explains values within this many sigmas. 0 gives the "
            "classic non-informative class, at mid-grey.",
            advanced=True,
        ),
    ] = 4.0
    width: Annotated[
        float,
        Interval(ge=_MIN_SIGMA, le=1),
        Help(
            "Sigma of a new Gaussian class, of a range of 1; less gives more classes."
        ),
    ] = 0.07
    yager_lambda: Annotated[
        float,
        Interval(ge=0.2, le=5),
        Help("The exponent of Yager's pair; 1 is Lukasiewicz's.", advanced=True),
    ] = 0.5
    n_objects: ObjectCount = PAPER_OBJECTS

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        painted = None if self.mode == "unsupervised" else points.painted
        if painted is None and self.mode.startswith("supervised"):
            raise InputError("Supervised LAMDA needs painted labels to learn from.")
        if painted is None:
            points.check_distinct_count(2)
        report_progress("Fitting", 0, 1)
        size = min(len(points), max(_SUBSAMPLE_POINTS, self.n_objects))
        subsample = points.take(rng.choice(len(points), size, replace=False))
        rule, labels = self._build_initial_rule(subsample, points, painted)
        notes: list[str] = []
        if painted is None or self.mode == "supervised-then-unsupervised":
            rule = self._add_learned_classes(rule, subsample, notes)
        elif len(labels) < 2 and not self.reject:
            raise InputError(
                "Only one class is painted; paint another, or turn on reject."
            )
        rule = self._finalize_rule(rule, subsample)
        labels += [0] * int((rule.role == LEARNED).sum())
        names = {}
        if self.reject:
            names[len(labels)] = "Non-informative"
            labels.append(_find_unused_label(labels))
        return Fit(
            rule=rule,
            labels=tuple(labels) if any(labels) else None,
            names=names,
            notes=tuple(notes),
        )

    def _build_initial_rule(
        self, subsample: Points, points: Points, painted: Points | None
    ) -> tuple[AdequacyRule, list[int]]:
        """Return a rule of the painted classes then the NIC, and the painted labels."""
        low, high = np.quantile(
            subsample.x, (_CLIP_QUANTILE, 1 - _CLIP_QUANTILE), axis=1
        )
        if (is_constant := low == high).any():
            low[is_constant], high[is_constant] = (
                points.x[is_constant].min(1),
                points.x[is_constant].max(1),
            )
        labels, means = np.zeros(0, int), np.zeros((0, subsample.feature_count))
        variances = means
        if painted is not None:
            labels, means = compute_painted_means(painted)
            if len(labels) + self.reject > MAX_CLASSES:
                raise InputError(
                    f"strokes has {len(labels)} classes and reject=True adds one; "
                    f"the maximum is {MAX_CLASSES}."
                )
            low, high = np.minimum(low, means.min(0)), np.maximum(high, means.max(0))
        span = np.where(high > low, high - low, 1)
        if painted is not None:
            variances = _compute_painted_variances(
                painted, labels, means, self.width * span
            )
        centers = np.vstack([means, low + span / 2])
        rule = AdequacyRule(
            centers=centers,
            low=low,
            span=span,
            rho=(centers - low) / span,
            sigma=np.vstack([np.sqrt(variances), span]).clip(_MIN_SIGMA * span) / span,
            role=np.array([PAINTED] * len(labels) + [NIC]),
            marginal=self.marginal,
            norm=self.norm,
            exigency=self.exigency,
            yager_lambda=self.yager_lambda,
            reach=self.reach,
        )
        return rule, labels.tolist()

    def _add_learned_classes(
        self, rule: AdequacyRule, subsample: Points, notes: list[str]
    ) -> AdequacyRule:
        """Add the classes learned from the objects that no painted class explains."""
        painted_count, op = len(rule.rho) - 1, rule.operator
        x = subsample.x
        if painted_count:
            x = x.compress(rule.take(slice(painted_count)).find_unexplained(x), axis=1)
        max_new_classes = min(self.max_classes, MAX_CLASSES - 1 - painted_count)
        if max_new_classes < 1 or not x.size:
            return rule
        values = scale_descriptors(op, x[:, : self.n_objects], rule.low, rule.span)
        # A narrow class initialized halfway to 0.5 would not contain its first object.
        prior = 0 if self.marginal == "gaussian" and self.reach else 1
        nic = compute_nic_terms(op, len(values), self.reach)
        rho = learn_prototypes(op, values, nic, self.width, prior, max_new_classes)
        if len(rho) == max_new_classes:
            notes.append(format_limit_note(max_new_classes))

        def build_rule_with(rho: np.ndarray) -> AdequacyRule:
            grown = rule.take(
                [*range(painted_count), *[painted_count] * (len(rho) + 1)]
            )
            new_values = {
                "rho": rho,
                "centers": rule.low + rule.span * rho,
                "sigma": self.width,
                "role": LEARNED,
            }
            arrays: dict[str, Any] = {n: getattr(grown, n).copy() for n in new_values}
            for name, value in new_values.items():
                arrays[name][painted_count:-1] = value
            return replace(grown, **arrays)

        index = build_rule_with(rho).take(slice(-1)).assign(x)
        sizes = np.bincount(index, minlength=painted_count + len(rho))[painted_count:]
        min_size = self.min_share * len(subsample)
        if not painted_count and len(rho) > 1:
            min_size = min(min_size, np.sort(sizes)[-2])
        rho = rho[sizes >= max(min_size, 1)]
        if not painted_count and len(rho) == 1:
            notes.append("Only one class arose; raise the exigency or lower the width.")
        return build_rule_with(rho)

    def _finalize_rule(self, rule: AdequacyRule, subsample: Points) -> AdequacyRule:
        """Drop the NIC unless `reject` is set, and measure centres and sharpness."""
        rule = rule if self.reject else rule.take(slice(-1))
        means = compute_class_means(subsample, rule.assign(subsample.x), rule.centers)[
            0
        ]
        painted = rule.role[:, None] == PAINTED
        rule = replace(rule, centers=np.where(painted, rule.centers, means))
        if rule.marginal == "gaussian" or len(means) < 2:
            return rule
        margin = np.median(
            np.sort(rule.compute_energies(subsample.x[:, :2000]), axis=0)[1]
        )
        return replace(
            rule, sharpness=_TARGET_MARGIN_NATS / float(margin.clip(1e-4, 3))
        )


def _compute_painted_variances(
    painted: Points, labels: np.ndarray, means: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """Return class variances, regularized by one pseudo-deviation of `width`."""
    index = labels.searchsorted(np.asarray(painted.labels)).astype(np.uint8)
    squares = np.square(painted.x - means.T[:, index]).astype(np.float32, order="C")
    variances, sizes = compute_class_means(replace(painted, x=squares), index, means)
    return variances + width**2 / sizes[:, None]


def _find_unused_label(labels: list[int]) -> int:
    """Return a label above the painted ones and those that will replace the 0s."""
    last = max(*labels, len(labels), 0) + 1
    return last if last <= MAX_LABEL else next(n for n in count(1) if n not in labels)
