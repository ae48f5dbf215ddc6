"""The constants of the lesion search that decide how much is marked."""

from dataclasses import dataclass

import numpy as np

NO_LESION_MARGIN = np.float32(-9)
"""A margin that is not marked at any sensitivity."""


@dataclass(frozen=True)
class LesionConstants:
    """Thresholds, in standard deviations of normal tissue unless stated.

    ``benchmarks/pathology.py`` varies them.

    Attributes
    ----------
    seed
        Minimum brightness above cortex of a lesion's peak, in pure white matter.
    grey
        Increase of the threshold where the atlas expects no white matter.
    load
        Decrease of the threshold in a patient with a high lesion load.
    beside
        Increase of the threshold in a patient with a mass, which displaces anatomy.
    edge
        A lesion or a mass ends at this fraction of its peak contrast.
    mass
        Minimum blurred brightness of a mass above the other hemisphere.
    enhancing
        Minimum contrast enhancement.
    """

    seed: float = 1.2
    grey: float = 5.0
    load: float = 1.1
    beside: float = 1.4
    edge: float = 0.43
    mass: float = 1.5
    enhancing: float = 2.0
