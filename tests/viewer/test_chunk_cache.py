import pickle
from functools import partial

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

import napari_mrclust as mr
from napari_mrclust.core.raster import Raster, read_region
from napari_mrclust.viewer.layer_data import make_channel_layer_data, with_chunk_cache

VALUES = np.random.default_rng(0).random((37, 20, 30), np.float32)


def make_chunked_raster(reader):
    return Raster(reader, VALUES.shape, VALUES.dtype, (16, 16, 16))


def test_cached_slices_match_source_before_and_after_pickling():
    raster = with_chunk_cache(make_chunked_raster(partial(read_region, VALUES)))
    for copy in (raster, pickle.loads(pickle.dumps(raster))):
        for key in (36, np.s_[3:35, 17], np.s_[..., 15:17], np.s_[::2], ...):
            assert np.array_equal(copy[key], VALUES[key])


def test_scrolling_within_cached_chunks_does_not_read_source():
    reads, viewer = [], ViewerModel()
    raster = make_chunked_raster(lambda region: reads.append(region) or VALUES[region])
    (layer,) = make_channel_layer_data(mr.Volume.from_arrays({"t1": raster}))
    scan = viewer.add_layer(Layer.create(*layer))
    session = mr.show(mr.cluster(scan, mask="none"), viewer)
    session.go_to(16)
    reads.clear()
    for index in range(17, 32):
        session.go_to(index)
    assert not reads
    session.go_to(32)
    assert 0 < len(reads) <= 4
