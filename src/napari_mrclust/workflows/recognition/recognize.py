"""Rank the prototypes of a codebook by their LAMDA adequacy to an image."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from annotated_types import Interval

from ...algorithms import adequacy as formulas
from ...algorithms.adequacy import MIN_MAX, Marginal, Norm, Operator
from ...core.aliases import PathLike, VolumeLike
from ...core.parameters import Help
from ...core.progress import check_cancelled
from ...core.records import Record
from .codebook import Codebook, compute_descriptors, read_plane

if TYPE_CHECKING:
    import pandas as pd

_LEVELS = np.linspace(0, 1, 256)
_GAINS = 2 ** (np.array([0, 1, -1, 2, -2, 3, -3, 4, -4]) / 8)
"""Candidate gains from 0.71 to 1.41, nearest to 1 first, so that ties favour 1."""
_PROBE_COUNT = 1000
"""Number of pixels that `match_brightness` samples."""


class RecognitionOptions(Record):
    """The options of `recognize`, declared for forms and the command."""

    marginal: Annotated[
        Marginal, Help("How well a pixel suits a prototype's.", "Marginal adequacy")
    ] = "gaussian"
    norm: Annotated[Norm, Help("How the pixels' adequacies are combined.")] = (
        "lukasiewicz"
    )
    exigency: Annotated[
        float,
        Interval(ge=0, le=1),
        Help("1 asks that all pixels suit a prototype; 0 that some do."),
    ] = 1.0
    width: Annotated[
        float,
        Interval(ge=0.001, le=1),
        Help("The Gaussian's sigma, as a share of the range.", advanced=True),
    ] = 0.06
    yager_lambda: Annotated[
        float,
        Interval(ge=0.05, le=10),
        Help("The exponent of Yager's pair; 1 is Lukasiewicz's.", advanced=True),
    ] = 0.5
    per_pixel: Annotated[
        bool,
        Help(
            "Average over the pixels. Without it, as in the paper, most adequacies "
            "of a large image read 0 or 1.",
            advanced=True,
        ),
    ] = True


@dataclass(frozen=True, eq=False)
class Recognition:
    """The adequacy of an image to each prototype of a codebook.

    Attributes
    ----------
    best, index, adequacy
        The label of the best prototype, its index in the codebook, and its adequacy.
    adequacies
        Of every prototype, in the codebook's order; between 0 and 1.
    order
        The prototypes' indices, best first.
    """

    best: int | str
    index: int
    adequacy: float
    adequacies: np.ndarray = field(repr=False)
    order: np.ndarray = field(repr=False)
    labels: tuple[int | str, ...] = field(repr=False)

    def columns(self) -> dict[str, list[Any]]:
        """The `ranking` as a dict of columns."""
        scores: dict[int | str, float] = {}
        for i in self.order:
            scores.setdefault(self.labels[i], float(self.adequacies[i]))
        return {
            "rank": list(range(1, len(scores) + 1)),
            "label": list(scores),
            "adequacy": list(scores.values()),
        }

    @property
    def ranking(self) -> pd.DataFrame:
        """Rank, label and adequacy: one row per label, scored by its best prototype."""
        import pandas as pd

        return pd.DataFrame(self.columns())


def recognize(
    codebook: Codebook | PathLike,
    image: VolumeLike,
    *,
    slice_index: int | None = None,
    axis: int | None = None,
    marginal: Marginal = RecognitionOptions.marginal,
    norm: Norm = RecognitionOptions.norm,
    exigency: float = RecognitionOptions.exigency,
    width: float = RecognitionOptions.width,
    yager_lambda: float = RecognitionOptions.yager_lambda,
    per_pixel: bool = RecognitionOptions.per_pixel,
) -> Recognition:
    """Rank the entries of a codebook by their adequacy to an image.

    Parameters
    ----------
    codebook
        A `Codebook`, or its file.
    image
        An array, layer, file or `Volume`, or a list with one for each channel. It is
        resized to the codebook's size, unless that would change its proportions by
        more than a quarter. Channels are matched by name, or else by order.
    slice_index, axis
        The slice to take if `image` is a volume. The axis is by default the one
        that the codebook was sliced along.
    marginal
        ``"binomial"``, ``"binomial-center"``, ``"binomial-distance"`` or
        ``"gaussian"``.
    norm
        ``"min-max"``, ``"product"``, ``"lukasiewicz"``, ``"yager"`` or ``"hamacher"``.
    exigency
        The weight of the norm against its conorm, from 0 to 1.
    width
        The Gaussian's sigma, as a share of the range.
    yager_lambda
        The exponent of Yager's pair.
    per_pixel
        Average the norm over the pixels, so that the product becomes a geometric
        mean. Without it most adequacies read 0 or 1, though their order is kept.

    Examples
    --------
    >>> codebook = mr.Codebook.from_slices(volume)
    >>> mr.recognize(codebook, volume, slice_index=20).best
    20
    """
    options = RecognitionOptions(
        marginal=marginal,
        norm=norm,
        exigency=exigency,
        width=width,
        yager_lambda=yager_lambda,
        per_pixel=per_pixel,
    )
    if not isinstance(codebook, Codebook):
        codebook = Codebook.load(codebook)
    layout = codebook.layout
    axis = (layout.axis or 0) if axis is None else axis
    plane = read_plane(
        image, "The image", layout.color, layout.channels, slice_index, axis
    )
    operator = Operator.from_names(
        options.marginal, options.norm, options.exigency, options.yager_lambda
    )
    pixels = compute_descriptors(plane, layout)
    if layout.limits is None:
        pixels = match_brightness(pixels, codebook.prototypes)
    sums = sum_pixel_terms(operator, options.width, pixels, codebook.prototypes)
    if options.per_pixel and operator.norm != MIN_MAX:
        sums /= codebook.prototypes[0].size
    order, adequacies = (
        rank_prototypes(operator, sums),
        formulas.compute_adequacy(operator, sums[0], sums[1]),
    )
    best_index = int(order[0])
    return Recognition(
        layout.labels[best_index],
        best_index,
        float(adequacies[best_index]),
        adequacies,
        order,
        layout.labels,
    )


def match_brightness(image: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    """Return `image` times the gain that makes it most similar to any of `prototypes`.

    An image is scaled by its brightest pixels, which noise or a lesion can shift.
    """
    probe_indices = np.random.default_rng(0).integers(image.size, size=_PROBE_COUNT)
    prototype_values = prototypes.reshape(len(prototypes), -1)[:, probe_indices]
    lookup_tables = (
        np.rint(_GAINS[:, None] * np.arange(256)).clip(max=255).astype(np.int16)
    )
    similarities = np.exp(-0.5 * (_LEVELS / RecognitionOptions.width) ** 2)
    scores = [
        similarities.take(np.abs(prototype_values - values)).sum(axis=1).max()
        for values in lookup_tables[:, image.ravel()[probe_indices]]
    ]
    return lookup_tables[np.argmax(scores)].astype(np.uint8)[image]


def sum_pixel_terms(
    operator: Operator, width: float, image: np.ndarray, prototypes: np.ndarray
) -> np.ndarray:
    """Return the sums `t`, `s` and `total` of `image` as a (3, prototype) array.

    `image` and `prototypes` are uint8, so a 256 x 256 table covers all pixel pairs.
    """
    table = formulas.compute_terms(operator, _LEVELS, width)
    log_mu = formulas.compute_log_marginal(operator, _LEVELS[:, None], table).ravel()
    t, s = formulas.compute_generators(operator, log_mu)
    row_offsets = image.ravel().astype(np.intp) * len(_LEVELS)
    sums = np.zeros((3, len(prototypes)))
    for i, prototype in enumerate(prototypes):
        check_cancelled()
        table_indices = row_offsets + prototype.ravel()
        log_marginals = log_mu.take(table_indices)
        sums[2, i] = -log_marginals.sum()
        if operator.norm == MIN_MAX:
            sums[:2, i] = -log_marginals.min(), -log_marginals.max()
        else:
            sums[0, i] = t.take(table_indices).sum()
            sums[1, i] = s.take(table_indices).sum() if operator.exigency < 1 else 0
    return sums


def rank_prototypes(operator: Operator, sums: np.ndarray) -> np.ndarray:
    """Return prototype indices, best first; the marginals' product breaks ties."""
    return np.lexsort((sums[2], formulas.compute_cost(operator, *sums)))
