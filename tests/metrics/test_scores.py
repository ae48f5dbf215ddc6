"""Fidelity and SICM against direct implementations of their definitions."""

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

import napari_mrclust as mr
from napari_mrclust.engine import tiles
from napari_mrclust.model import segmentation


@pytest.fixture
def result(head, monkeypatch):
    # Small enough that every axis is split into several tiles.
    monkeypatch.setattr(tiles, "TILE_VALUES", 4000)
    monkeypatch.setattr(segmentation, "_BOX_VALUES", 1)
    return mr.cluster(head.volume, mr.FuzzyCMeans(n_clusters=4), mask=head.brain)


def stack_channels(result):
    return np.array(list(result.volume.channels.values()), float)


def compute_expected_indices(errors, peak):
    rmse = np.sqrt(np.mean(errors**2))
    return [errors.max(), errors.mean(), rmse**2, rmse, 20 * np.log10(peak / rmse)]


def test_fidelity_is_exact_overall_and_per_slice(result, head):
    values, labels = stack_channels(result), np.asarray(result.labels)
    errors = np.linalg.norm(
        values - np.moveaxis(result.centers[labels - 1 * (labels > 0)], -1, 0), axis=0
    )
    actual, names = result.fidelity(), ["me", "mae", "mse", "rmse", "psnr"]
    assert actual.peak == values[:, head.brain].max()
    assert [getattr(actual, n) for n in names] == pytest.approx(
        compute_expected_indices(errors[head.brain], actual.peak)
    )
    assert np.allclose(result.residual, errors * head.brain, rtol=1e-5)
    for axis in range(3):
        table = actual.along(axis)
        for i, (e, m) in enumerate(
            zip(*np.moveaxis([errors, head.brain], axis + 1, 1), strict=True)
        ):
            expected = (
                compute_expected_indices(e[m > 0], actual.peak)
                if m.any()
                else [np.nan] * 5
            )
            assert list(table.loc[i, names]) == pytest.approx(expected, nan_ok=True)


def test_psnr_of_uint8_image_matches_scikit_image():
    image = np.random.default_rng(0).integers(0, 200, (30, 40), np.uint8)
    result = mr.cluster(image, mask="none")
    expected = peak_signal_noise_ratio(
        image, np.asarray(result.quantized)[0, 0], data_range=255
    )
    assert result.fidelity().psnr == pytest.approx(expected)
    assert result.fidelity(peak=25.5).psnr == pytest.approx(expected - 20)


@pytest.mark.parametrize("threshold", [15, 4.5])
def test_sicm_is_exact_overall_per_class_and_per_slice(result, threshold):
    values, labels = stack_channels(result), np.asarray(result.labels)
    grey = 255 * values / result.model.scaling.scale[:, None, None, None]
    close = np.zeros(labels.shape)
    for label in range(1, 5):
        class_values = grey[:, labels == label]
        close[labels == label] = 100 * (
            np.abs(class_values - class_values.mean(axis=1, keepdims=True)) <= threshold
        ).mean(axis=0)

    def per_class(where):
        return [
            close[where][labels[where] == c].mean()
            for c in np.unique(labels[where])
            if c
        ]

    actual = result.sicm(threshold)
    assert list(actual.per_class["ici"]) == pytest.approx(per_class(...))
    assert (actual.ici, actual.icc) == pytest.approx(
        (np.mean(per_class(...)), 100 - actual.ici)
    )
    assert actual.weighted_ici == pytest.approx(close[labels > 0].mean())
    for axis in range(3):
        expected = np.mean(per_class((slice(None),) * axis + (25,)))
        assert actual.along(axis)["ici"][25] == pytest.approx(expected)
    assert np.isnan(actual.per_slice["ici"][39])


def test_sicm_on_blocks_has_a_mean_for_each_voxel_of_the_block(head):
    image = head.volume["T1"][24]
    result = mr.cluster(image, mr.KMeans(n_clusters=9), mask="none", block=(1, 2, 2))
    labels = np.asarray(result.labels)[0, ::2, ::2]
    blocks = (
        np.array([image[y::2, x::2] for y in (0, 1) for x in (0, 1)])
        * 255.0
        / result.model.scaling.scale[0]
    )
    members = [blocks[:, labels == c] for c in range(1, 10)]
    expected = [
        100 * (np.abs(m - m.mean(axis=1, keepdims=True)) <= 15).mean() for m in members
    ]
    assert result.sicm().ici == pytest.approx(np.mean(expected))
    assert result.sicm(on="voxels").ici < result.sicm().ici


def test_mean_typicality_is_per_slice(result, head):
    expected = np.asarray(result.typicality)[:, 20][head.brain[:, 20]].mean()
    assert result.slices(axis=1)["typicality"][20] == pytest.approx(expected, rel=1e-5)


def test_voxels_that_are_not_finite_are_counted(head):
    t2 = head.volume["T2"].astype(float)
    t2[20, 20, 20:22] = np.nan, np.inf
    assert mr.cluster([head.volume["T1"], t2]).get_tally().non_finite == 2
