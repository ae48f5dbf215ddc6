import numpy as np
import pytest
from helpers import compute_mean_dice
from scipy import ndimage, special

import napari_mrclust as mr
from napari_mrclust.engine.masker import Masker
from napari_mrclust.model.smoothing import smooth_energies


@pytest.mark.parametrize("shape", [(5, 6, 37), (1, 9, 9), (4, 1, 1)])
@pytest.mark.parametrize("sweeps", [1, 3])
def test_smoothing_matches_reference_convolution(shape, sweeps):
    rng = np.random.default_rng(0)
    inside = rng.random(shape) < 0.8
    energies = rng.normal(size=(4, inside.sum())).astype(np.float32)
    pulls = np.zeros((1, 3, 3, 3))
    pulls[0, ::2, 1, 1], pulls[0, 1, ::2, 1], pulls[0, 1, 1, ::2] = 0.2, 0.8, 0.4
    expected, beliefs = energies, np.zeros((4, *shape))
    for _ in range(sweeps):
        beliefs[:, inside] = special.softmax(-expected, axis=0)
        support = ndimage.convolve(beliefs, pulls, mode="constant")
        expected = energies - support[:, inside]
    actual = smooth_energies(energies, Masker(inside), (4, 1, 2), 0.8, sweeps)
    assert np.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("method", ["kmeans", "fcm", "gmm"])
def test_smoothing_improves_accuracy_on_noisy_slice(method):
    phantom = mr.make_phantom((1, 176, 144), noise=0.1, channels=["T1"])
    unsmoothed, smoothed = (
        compute_mean_dice(
            mr.cluster(phantom.volume, method, mask=phantom.brain, smoothing=s).labels,
            phantom.labels,
        )
        for s in (0, 1)
    )
    assert smoothed > unsmoothed + 0.02


def test_single_slice_thickness_does_not_change_labels():
    image = np.random.default_rng(0).normal(100, 9, (1, 40, 40))
    thin, thick = (
        mr.cluster(mr.Volume.from_arrays(image, (mm, 2, 2)), mask="none", smoothing=1)
        for mm in (0.1, 9)
    )
    assert np.array_equal(thin.labels, thick.labels)
