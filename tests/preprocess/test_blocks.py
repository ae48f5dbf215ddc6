import numpy as np
import pytest
from skimage.util import view_as_blocks

from napari_mrclust.engine.masker import Masker
from napari_mrclust.preprocess.blocks import group_into_blocks


@pytest.mark.parametrize("block", [(1, 2, 2), (2, 3, 4), (3, 1, 1)])
@pytest.mark.parametrize("fraction", [0.2, 0.9, 1])
def test_blocks_match_a_padded_view(block, fraction):
    rng = np.random.default_rng(0)
    image, inside = (
        rng.random((2, 5, 7, 9), np.float32),
        rng.random((5, 7, 9)) < fraction,
    )
    overhang = [(0, -n % side) for n, side in zip(inside.shape, block, strict=True)]
    padded = [np.pad(np.where(inside, c, np.nan), overhang, "edge") for c in image]
    blocks = np.array([view_as_blocks(c, block) for c in padded])
    voxels = blocks[:, *(np.argwhere(inside) // block).T].reshape(2, inside.sum(), -1)
    filled = np.where(np.isnan(voxels), np.nanmean(voxels, 2, keepdims=True), voxels)

    x, block_indices = group_into_blocks(image[:, inside].copy(), Masker(inside), block)
    assert np.allclose(
        x[:, block_indices], filled.transpose(0, 2, 1).reshape(len(x), -1)
    )
    assert len(np.unique(block_indices)) == x.shape[1]
