"""Rasters as dask arrays."""

from functools import partial
from itertools import product
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np

from ..core.raster import Raster, Source, as_raster
from ..core.regions import list_regions
from .tiles import compute_array, plan_tiles


class LazyArray(da.Array):
    """A read-only dask array that slices before it computes.

    A plain dask array computes every chunk that a slice touches, so a coronal
    slice of axial slabs costs the whole volume. Here it costs one slice.
    """

    raster: Raster

    def __getitem__(self, key: Any) -> da.Array:
        view = self.raster.get_view(key)
        if view is None or view.size == 0:
            return super().__getitem__(key)
        return as_lazy_array(view)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("This map is read-only; edit a copy made by np.array().")

    def compute(self, **options: Any) -> Any:
        """Return the values as a numpy array, without dask's concatenation copy."""
        return super().compute(**options) if options else compute_array(self.raster)[()]


def as_lazy_array(source: Source) -> LazyArray:
    """Wrap `source` in a `LazyArray`."""
    raster = as_raster(source)
    chunks = plan_tiles(raster.shape, raster.chunk_shape)
    # Use a unique name: napari's cache would serve stale pixels for a reused one.
    name = f"mrclust-{uuid4().hex}"
    indices = product(*(range(len(lengths)) for lengths in chunks))
    graph = {
        (name, *index): (partial(raster.read, region),)
        for index, region in zip(indices, list_regions(chunks), strict=True)
    }
    array = LazyArray(
        graph, name, chunks, meta=np.empty((0,) * raster.ndim, raster.dtype)
    )
    array.raster = raster
    return array
