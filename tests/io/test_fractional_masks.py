"""Fractional masks are cut at half height; label maps and stripped scans are not."""

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import napari_mrclust as mr
from napari_mrclust.io.maps import load_mask

SHAPE = (32, 36, 40)


def compute_mask(values, labels=None):
    volume = mr.Volume.from_arrays(np.zeros(values.shape, "f4"))
    return np.asarray(load_mask(values, volume, "mask", labels)[0]) != 0


def make_lesions():
    noise = np.random.default_rng(0).normal(size=SHAPE)
    smooth = ndimage.gaussian_filter(noise, 2)
    return (smooth > np.quantile(smooth, 0.93)).astype(float)


def make_radii():
    return np.linalg.norm(np.indices(SHAPE).T - np.array(SHAPE) / 2, axis=-1).T


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("shift", [(0.4, 0, 0), 0.4])
@pytest.mark.parametrize(("height", "dtype"), [(1, "f4"), (255, "f4"), (255, "u1")])
@pytest.mark.parametrize("outline", [make_lesions(), 1.0 * (make_radii() < 13)])
def test_interpolated_outline_is_cut_at_half_height(
    outline, height, dtype, shift, order
):
    values = ndimage.shift(outline * height, shift, order=order)
    values = (values.round().clip(0, 255) if dtype == "u1" else values).astype(dtype)
    expected = values >= height / 2
    assert np.array_equal(compute_mask(values), expected)
    assert np.array_equal(compute_mask(values, (height,)), expected)
    assert np.array_equal(compute_mask(da.from_array(values, 16)), expected)


def test_single_slice_outline_keeps_its_volume():
    outline = 1.0 * (make_radii() < 8)
    outline[np.arange(SHAPE[0]) != 16] = 0
    values = ndimage.shift(outline, (0.4, 0, 0), order=1)
    assert np.array_equal(compute_mask(values), outline > 0)


@pytest.mark.parametrize("floor", [0, 0.02])
def test_probability_map_is_cut_at_half_height(floor):
    values = floor + (1 - floor) * ndimage.gaussian_filter(make_lesions(), 1)
    assert np.array_equal(compute_mask(values), values >= 0.5)


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize("labels", [(1, 2, 3), (10, 150, 250), (2, 41, 2035)])
def test_label_map_keeps_every_label(labels, dtype):
    values = np.array([*labels[::-1], 0], dtype)[np.digitize(make_radii(), (7, 11, 14))]
    assert np.array_equal(compute_mask(values), values != 0)


def test_single_slice_instance_labels_are_preserved():
    values = np.zeros(SHAPE, "u1")
    values[::4, ::6, ::8] = np.arange(1, 241).reshape(8, 6, 5)
    assert np.array_equal(compute_mask(values), values != 0)


@pytest.mark.parametrize("units", ["raw", "unit", "byte", "z-score"])
def test_stripped_scan_keeps_dark_tissue(units):
    rng, radii = np.random.default_rng(0), make_radii()
    scan = np.array([800, 550, 200, 0])[np.digitize(radii, (10, 13, 15))]
    scan = scan + rng.normal(0, 25, SHAPE)
    inside = radii < 15
    values = {
        "raw": scan,
        "unit": scan / scan.max(),
        "byte": (255 * scan / scan.max()).clip(0).astype("u1"),
        "z-score": (scan - scan[inside].mean()) / scan[inside].std(),
    }[units]
    assert np.array_equal(compute_mask(values * inside), inside)


def test_lesion_mask_is_cut_at_half_height():
    phantom = mr.make_phantom((48, 56, 48))
    outline = np.zeros(phantom.volume.shape)
    outline[26:31, 24:30, 14:19] = 1
    values = ndimage.shift(outline, 0.4, order=3)
    result = mr.segment_tissues(phantom.volume.select("T1"), lesion_mask=values)
    assert np.array_equal(np.asarray(result.labels) == 4, values >= 0.5)
