import numpy as np

import napari_mrclust as mr


def test_border_voxels_are_unmixed_and_interior_voxels_stay_pure():
    true = np.zeros((3, 6, 20, 60))
    true[0, ..., :20], true[1, ..., 20:40], true[2, ..., 40:] = 1, 1, 1
    true[:2, ..., 20] = np.reshape([0.3, 0.7], (2, 1, 1))
    true[1:, ..., 39] = np.reshape([0.6, 0.4], (2, 1, 1))
    image = np.tensordot([100, 500, 800], true, 1)
    image += np.random.default_rng(0).normal(0, 2, image.shape)
    result = mr.cluster(image, mask="none")
    fractions = np.asarray(result.fractions)
    assert np.abs(fractions - true).max() < 0.05
    assert (fractions[1, ..., 22:38] == 1).all()
    assert np.array_equal(result.fractions[..., 20], fractions[..., 20])
