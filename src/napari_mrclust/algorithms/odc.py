"""The objective dialectical classifier."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Interval

from ..core.limits import MAX_CLASSES
from ..core.parameters import Help
from ..core.progress import check_cancelled, report_progress
from .initialization import initialize_kmeans_plusplus
from .method import Fit, Method
from .points import Points
from .poles import GREY_LEVELS, PoleRule, PoleSystem, run_competition
from .valleys import sample_dithered

PoleCount = Interval(ge=2, le=MAX_CLASSES)
Fraction = Interval(ge=0, le=1)


class ODC(Method, kind="odc"):
    """Poles compete, and crises remove weak or close ones; it finds the class count.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.ODC(min_poles=3))
    """

    title = "Dialectical classifier (ODC)"
    rank = 40
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {
            "n_poles": 14,
            "min_poles": 12,
            "n_phases": 2,
            "phase_length": 150,
            "draws": 1000,
            "min_force": 0.05,
            "min_contradiction": 0.01,
            "min_valley": 0.0,
            "step": 0.1,
            "max_crisis": 0.35,
        }
    }

    n_poles: Annotated[int, PoleCount, Help("Poles at the start.", label="Poles")] = 24
    min_poles: Annotated[
        int, PoleCount, Help("A crisis leaves at least this many.")
    ] = 2
    min_force: Annotated[
        float,
        Fraction,
        Help("A pole that wins less than this share of the most is dropped."),
    ] = 0.01
    min_contradiction: Annotated[
        float,
        Fraction,
        Help("Poles closer than this share of the data's range are fused."),
    ] = 0.01
    min_valley: Annotated[
        float,
        Fraction,
        Help(
            "Poles are also fused unless density dips by this share between them. "
            "0 turns that off, as in the paper."
        ),
    ] = 0.1
    max_loss: Annotated[
        float,
        Fraction,
        Help(
            "Poles with no dip between them stay apart if fusing would lose this "
            "share of the variance, unless they are halves of one bell.",
            advanced=True,
        ),
    ] = 0.1
    n_phases: Annotated[
        int,
        Interval(ge=1, le=1000),
        Help("Historical phases.", "Phases", advanced=True),
    ] = 2
    phase_length: Annotated[
        int, Interval(ge=1, le=100_000), Help("Iterations in a phase.", advanced=True)
    ] = 100
    draws: Annotated[
        int, Interval(ge=1, le=100_000), Help("Voxels in an iteration.", advanced=True)
    ] = 500
    step: Annotated[
        float,
        Interval(gt=0, le=1),
        Help("The step size as a phase begins; it falls to 0.", advanced=True),
    ] = 0.1
    max_crisis: Annotated[
        float,
        Fraction,
        Help(
            "Noise between phases, as a share of the gap to the next pole.",
            advanced=True,
        ),
    ] = 0.1
    similarity: Annotated[
        Literal["softmax", "canonical"],
        Help(
            "Membership: the paper's softmax, or that of fuzzy c-means.", advanced=True
        ),
    ] = "softmax"

    def __post_init__(self) -> None:
        if self.min_poles > self.n_poles:
            raise ValueError("min_poles cannot exceed n_poles")

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        points.check_distinct_count(self.min_poles)
        start = initialize_kmeans_plusplus(
            points.summary.subsample(4000, rng), self.n_poles, 1, rng
        )[0]
        system = PoleSystem(start, list(range(1, len(start) + 1)), np.zeros(len(start)))
        x = sample_dithered(points, rng) if self.min_valley > 0 else None
        trace = []
        for phase in range(1, self.n_phases + 1):
            report_progress("Fitting", phase - 1, self.n_phases)
            system.phase = phase
            trace += self._run_phase(system, points, rng)
            system.drop_weak(self.min_force, self.min_poles)
            system.fuse_close(self.min_contradiction, self.min_poles)
            if x is not None:
                system.fuse_unseparated(
                    x, self.min_valley, self.max_loss, self.min_poles
                )
            for row in range(len(system)):
                system.record_event(row, "survived")
            if phase < self.n_phases:
                self.synthesize_poles(system)
                self._perturb_poles(system, rng)
        if any(
            e.phase == self.n_phases and e.fate != "survived" for e in system.history
        ):
            # The last crisis removed poles, so the remaining ones are fitted again.
            trace += self._run_phase(system, points, rng)
        rule = PoleRule.from_centers(
            system.weights, points.summary, similarity=self.similarity
        )
        return Fit(rule=rule, trace=tuple(trace), poles=tuple(system.history))

    def synthesize_poles(self, system: PoleSystem) -> None:
        """Add poles between phases. The classifier adds none."""

    def _run_phase(
        self, system: PoleSystem, points: Points, rng: np.random.Generator
    ) -> list[float]:
        """Run one phase of competition, set the forces, and return the errors."""
        gain = GREY_LEVELS / len(system) if self.similarity == "softmax" else 0.0
        wins, trace = np.zeros(len(system)), []
        for step in np.linspace(self.step, 0, self.phase_length, endpoint=False):
            check_cancelled()
            draws = rng.integers(len(points), size=self.draws)
            trace.append(
                run_competition(points.x, draws, step, gain, system.weights, wins)
            )
        system.forces = wins / wins.max()
        return trace

    def _perturb_poles(self, system: PoleSystem, rng: np.random.Generator) -> None:
        nearest_distances = np.sort(system.compute_contradictions(), axis=1)[:, 1:2]
        noise = (
            self.max_crisis
            * nearest_distances
            * rng.standard_normal(system.weights.shape)
        )
        low, high = min(system.weights.min(), 0), max(system.weights.max(), 1)
        system.weights = np.clip(system.weights + noise, low, high)
