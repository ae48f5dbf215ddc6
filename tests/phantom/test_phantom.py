import pickle

import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.cluster.vq import kmeans2

from napari_mrclust.core.errors import InputError
from napari_mrclust.phantom import TISSUES, make_phantom

SMALL = (40, 48, 40)
MEDIUM = (72, 88, 72)
ALL_CHANNELS = ("PD", "T1", "T2", "FLAIR", "T1ce")
CSF, GREY, WHITE, LESION = 1, 2, 3, 4


def render_channel(name="T1", shape=SMALL, **options):
    return np.asarray(make_phantom(shape, channels=[name], **options).volume[name])


def test_region_equals_slice_of_full_array():
    # Large enough to be computed in more than one block.
    phantom = make_phantom(MEDIUM, bias=0.2, lesion=True)
    rng = np.random.default_rng(0)
    for raster in (phantom.volume["T2"], phantom.labels, phantom.brain):
        full_array = np.asarray(raster)
        assert full_array.dtype == raster.dtype
        for _ in range(15):
            box = tuple(slice(*sorted(rng.integers(n + 1, size=2))) for n in MEDIUM)
            np.testing.assert_array_equal(raster[box], full_array[box])
        np.testing.assert_array_equal(raster[:, :, 31], full_array[:, :, 31])


def test_channel_is_independent_of_other_channels():
    together = make_phantom(SMALL, bias=0.2).volume["T2"]
    np.testing.assert_array_equal(render_channel("T2", bias=0.2), together)


def test_phantom_pickles_without_voxels():
    phantom = make_phantom(SMALL)
    full_array = np.asarray(phantom.volume["PD"])
    data = pickle.dumps(phantom)
    assert len(data) < 10_000
    np.testing.assert_array_equal(pickle.loads(data).volume["PD"], full_array)


def test_seed_determines_folds_and_noise():
    np.testing.assert_array_equal(render_channel(seed=1), render_channel(seed=1))
    assert np.mean(render_channel(seed=0)[-1] != render_channel(seed=1)[-1]) > 0.9
    a, b = (make_phantom(SMALL, seed=seed) for seed in (0, 1))
    is_different = np.asarray(a.labels) != np.asarray(b.labels)
    assert is_different[np.asarray(a.brain)].mean() > 0.15


@pytest.mark.parametrize("shape", [(1, 64, 64), (24, 28, 24), (1024, 1024, 1024)])
def test_field_of_view_is_independent_of_shape(shape):
    phantom = make_phantom(shape)
    grid = phantom.volume.grid
    assert grid.is_anatomical
    np.testing.assert_allclose(np.multiply(grid.spacing, shape), (180, 220, 180))
    center = grid.affine @ [*((n - 1) / 2 for n in shape[::-1]), 1]
    np.testing.assert_allclose(center[:3], 0, atol=1e-9)
    assert set(np.unique(phantom.labels[shape[0] // 2])) == set(TISSUES) - {LESION}


def test_finer_grid_samples_same_anatomy():
    coarse = make_phantom((24, 28, 24)).labels
    np.testing.assert_array_equal(
        make_phantom((72, 84, 72)).labels[1::3, 1::3, 1::3], coarse
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_tissue_volumes_are_those_of_an_adult(seed):
    phantom = make_phantom(MEDIUM, seed=seed)
    labels, brain = np.asarray(phantom.labels), np.asarray(phantom.brain)
    np.testing.assert_array_equal(brain, np.isin(labels, (CSF, GREY, WHITE)))
    assert 1300 < brain.sum() * phantom.volume.grid.voxel_ml < 1700
    fractions = np.bincount(labels[brain]) / brain.sum()
    assert 0.15 < fractions[CSF] < 0.19
    assert 0.45 < fractions[GREY] < 0.48
    assert 0.34 < fractions[WHITE] < 0.38


def test_the_cortex_is_about_three_millimetres_thick():
    labels = make_phantom((360, 440, 360)).labels[250:290, 120:320, 80:280]
    white = labels == WHITE
    border = white & ndimage.binary_dilation(labels == GREY)
    to_fluid = ndimage.distance_transform_edt(labels != CSF, sampling=0.5)
    assert 2.5 < np.median(to_fluid[border]) < 3.6


@pytest.mark.parametrize(
    ("name", "dark_to_bright"),
    [
        ("PD", (WHITE, GREY, CSF)),
        ("T1", (CSF, GREY, WHITE)),
        ("T2", (WHITE, GREY, CSF)),
        ("FLAIR", (CSF, WHITE, GREY)),
    ],
)
def test_contrast_order(name, dark_to_bright):
    image = render_channel(name)
    assert image.dtype == np.uint16
    means = ndimage.mean(image, np.asarray(make_phantom(SMALL).labels), dark_to_bright)
    assert np.all(np.diff(means) > 20)


def test_kmeans_finds_the_tissues_on_a_small_grid():
    phantom = make_phantom(SMALL)
    brain = np.asarray(phantom.brain)
    truth = np.asarray(phantom.labels)[brain] - 1
    voxels = np.stack([phantom.volume[n][brain] for n in phantom.volume.names], axis=1)
    centers, labels = kmeans2(voxels.astype(float), 3, iter=30, minit="++", seed=0)
    labels = np.argsort(np.argsort(centers[:, 1]))[labels]
    intersection_counts = np.bincount(truth[labels == truth])
    assert (
        np.mean(2 * intersection_counts / (np.bincount(truth) + np.bincount(labels)))
        > 0.9
    )


def test_boundaries_have_partial_volume():
    labels = np.asarray(make_phantom(SMALL).labels)
    white = render_channel(noise=0)[labels == WHITE]
    assert 0.05 < np.mean(white < white.max()) < 0.4


def test_noise_is_rician_and_uncorrelated():
    clean, noisy = render_channel(noise=0), render_channel(noise=0.1).astype(float)
    white = np.median(clean[np.asarray(make_phantom(SMALL).labels) == WHITE])
    sigma, air = 0.1 * white, clean == 0
    assert stats.kstest(noisy[air], stats.rayleigh(scale=sigma).cdf).statistic < 0.015
    rice = stats.rice(white / sigma, scale=sigma)
    assert stats.kstest(noisy[clean == white], rice.cdf).statistic < 0.03
    neighbours = [(np.roll(noisy, 1, a), np.roll(air, 1, a)) for a in range(3)]
    for other, other_air in [*neighbours, (render_channel("T2", noise=0.1), air)]:
        assert (
            abs(np.corrcoef(noisy[air & other_air], other[air & other_air])[0, 1])
            < 0.03
        )


@pytest.mark.parametrize("seed", [0, 1])
def test_bias_is_smooth_and_differs_per_channel(seed):
    brain = np.asarray(make_phantom(SMALL, seed=seed).brain)
    gains = []
    for name in ALL_CHANNELS:
        unbiased, biased = (
            render_channel(name, seed=seed, noise=0, bias=b) for b in (0, 0.2)
        )
        gain = biased / np.where(brain, unbiased, np.nan)
        assert 0.79 < np.nanmin(gain) < 0.87
        assert 1.12 < np.nanmax(gain) < 1.21
        assert np.nanmax(abs(np.diff(gain))) < 0.04
        gains.append(gain[brain])
    assert np.abs(gains[0] - gains[1]).max() > 0.05


@pytest.mark.parametrize("seed", [0, 1])
def test_lesion_is_unilateral_and_hyperintense(seed):
    phantom = make_phantom(MEDIUM, seed=seed, lesion=True, channels=ALL_CHANNELS)
    labels = np.asarray(phantom.labels)
    lesion = labels == LESION
    assert 20 < lesion.sum() * phantom.volume.grid.voxel_ml < 80
    assert not lesion[..., : MEDIUM[2] // 2].any()
    assert phantom.brain[lesion].all()
    for name in ("T2", "FLAIR"):
        image = np.asarray(phantom.volume[name])
        assert image[lesion].mean() > 1.25 * image[labels == GREY].mean()
    enhanced = (
        phantom.volume["T1ce"][...] - phantom.volume["T1"][...].astype(float) > 300
    )
    assert 0.1 < enhanced[lesion].mean() < 0.6
    assert enhanced[labels == WHITE].mean() < 0.001


@pytest.mark.parametrize("noise", [0, 0.5])
def test_scan_without_skull_is_nonzero_exactly_in_brain(noise):
    phantom = make_phantom(SMALL, skull=False, noise=noise, bias=0.9)
    np.testing.assert_array_equal(phantom.brain, make_phantom(SMALL).brain)
    for raster in (*phantom.volume.channels.values(), phantom.labels):
        np.testing.assert_array_equal(np.asarray(raster) > 0, phantom.brain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (64, 64)}, "shape"),
        ({"shape": 64}, "shape"),
        ({"shape": (8, 8.5, 8)}, "shape"),
        ({"shape": (8, 0, 8)}, "voxels"),
        ({"shape": (10**6,) * 3}, "voxels"),
        ({"seed": -1}, "seed"),
        ({"seed": 0.5}, "seed"),
        ({"noise": 3}, "noise"),
        ({"noise": float("nan")}, "noise"),
        ({"bias": 1}, "bias"),
        ({"channels": ()}, "0 channels"),
        ({"channels": ("T1", "DWI")}, "no channel 'DWI'"),
        ({"channels": ("T1", "T1")}, "more than once"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        make_phantom(**options)
