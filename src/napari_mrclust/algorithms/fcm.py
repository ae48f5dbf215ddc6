"""Fuzzy c-means."""

from .fuzzy import FuzzyMethod


class FuzzyCMeans(FuzzyMethod, kind="fcm"):
    """Soft classes whose memberships follow partial volume.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.FuzzyCMeans(n_clusters=3, fuzziness=1.5))
    """

    title = "Fuzzy c-means"
    rank = 20
