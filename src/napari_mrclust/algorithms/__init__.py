"""Clustering methods, as functions of weighted points."""

import pkgutil
from functools import cache, lru_cache
from importlib import import_module

from ..core.records import Record
from .method import Method


def methods() -> dict[str, type[Method]]:
    """Return every clustering method class, keyed by its command-line name.

    Examples
    --------
    >>> mr.methods()["fcm"] is mr.FuzzyCMeans
    True
    """
    _import_method_modules()
    return dict(_sort_methods_by_rank(tuple(Record.kinds.values())))


@lru_cache(1)
def _sort_methods_by_rank(kinds: tuple[type[Record], ...]) -> dict[str, type[Method]]:
    method_classes = [cls for cls in kinds if issubclass(cls, Method)]
    return {cls.kind: cls for cls in sorted(method_classes, key=lambda cls: cls.rank)}


@cache
def _import_method_modules() -> None:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
