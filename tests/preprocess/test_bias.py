from dataclasses import replace

import numpy as np
import pytest
from helpers import compute_mean_dice
from numpy.polynomial import legendre

import napari_mrclust as mr
from napari_mrclust.core.regions import get_full_region
from napari_mrclust.preprocess.bias import Bias


def test_fields_are_legendre_series_in_any_region():
    shape, rng = (7, 9, 40), np.random.default_rng(0)
    series = rng.normal(0, 0.05, (5, 5, 5)) * (np.indices((5, 5, 5)).sum(axis=0) <= 4)
    box = [(0, n - 1) for n in shape]
    bias = Bias(box=box, limits=[(-0.2, 0.3)], offset=[0], coefficients=[series])
    log = legendre.leggrid3d(*(np.linspace(-1, 1, n) for n in shape), series)
    field = bias.compute_field(0, get_full_region(shape))
    assert np.allclose(field, np.exp(log.clip(-0.2, 0.3)), rtol=1e-5)
    assert np.allclose(
        bias.evaluate_at(np.indices(shape).reshape(3, -1)), field.ravel()
    )
    part = np.s_[2:3, 1:8, 5:34]
    assert np.array_equal(bias.compute_field(0, part), field[part])


@pytest.mark.parametrize("shape", [(50, 60, 50), (1, 176, 144)])
def test_synthetic_field_is_recovered(shape):
    phantom = mr.make_phantom(shape, channels=["T1", "T2"])
    brain = np.asarray(phantom.brain)
    _, y, x = np.ix_(*(np.linspace(-1, 1, n) for n in shape))
    logs = np.array(
        [0.25 * x - 0.3 * y * y + 0 * brain, 0.2 * np.sin(2 * y) + 0 * brain]
    )
    scans = zip(phantom.volume.channels.items(), np.exp(logs), strict=True)
    biased = {name: np.asarray(values) * field for (name, values), field in scans}
    volume = replace(phantom.volume, channels=biased)
    result = mr.cluster(volume, mask=brain, bias_correction=True)
    fields = np.asarray(result.bias_field)
    errors = (np.log(fields) - logs)[:, brain].std(axis=1)
    assert (errors < 0.25 * logs[:, brain].std(axis=1)).all()
    assert np.allclose(result.corrected * fields, list(biased.values()), rtol=1e-5)


@pytest.mark.parametrize("lesion", [False, True])
def test_correction_preserves_dice_of_unbiased_scan(lesion):
    phantom = mr.make_phantom((60, 72, 60), lesion=lesion, channels=["T1", "T2", "PD"])
    truth, brain = np.asarray(phantom.labels), np.asarray(phantom.brain)
    uncorrected, corrected = (
        mr.cluster(phantom.volume, mask=brain, bias_correction=on)
        for on in (False, True)
    )
    assert (
        compute_mean_dice(corrected.labels, truth)
        > compute_mean_dice(uncorrected.labels, truth) - 0.003
    )
    assert np.log(np.asarray(corrected.bias_field)[:, brain]).std() < 0.015


def test_too_few_voxels_leave_the_field_at_one():
    image = np.random.default_rng(0).uniform(50, 100, (3, 4, 5))
    result = mr.cluster(image, mask="none", bias_correction=True)
    assert (np.asarray(result.bias_field) == 1).all()
