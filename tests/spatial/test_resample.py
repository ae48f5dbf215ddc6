"""Resampling by header, compared with SimpleITK, and its use in `load`."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import save_nifti
from hypothesis import given
from hypothesis import strategies as st
from image_files import make_affine, make_unique_values, to_itk

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.core.grid import Grid
from napari_mrclust.core.raster import Raster
from napari_mrclust.io.axes import IDENTITY_ORIENTATION
from napari_mrclust.spatial import resample
from napari_mrclust.spatial.resample import resample_by_header


def make_random_grid(rng):
    """Return an oblique grid near the scanner's origin."""
    shape = tuple(rng.integers(2, 14, 3).tolist())
    affine = make_affine(rng.uniform(-180, 180, 3), rng.uniform(0.7, 2, 3), (0, 0, 0))
    affine[:3, 3] = affine[:3, :3] @ (rng.uniform(0, 1, 3) - np.array(shape[::-1]) / 2)
    return Grid(shape, affine, IDENTITY_ORIENTATION)


def make_z_translation(mm):
    return nib.affines.from_matvec(np.eye(3), [0, 0, mm])


@given(seed=st.integers(0, 10**6), dtype=st.sampled_from(["u1", "i2", "f4", "f8"]))
@pytest.mark.parametrize("nearest", [False, True])
def test_values_match_itk_for_any_tiling(nearest, seed, dtype):
    rng = np.random.default_rng(seed)
    source_grid, grid = make_random_grid(rng), make_random_grid(rng)
    values = rng.uniform(1, 200, source_grid.shape).astype(dtype)
    expected = sitk.Resample(
        to_itk(values.T.astype(float), source_grid.affine),
        to_itk(np.zeros(grid.shape).T, grid.affine),
        interpolator=sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear,
        defaultPixelValue=0 if nearest else np.nan,
    )
    output = resample_by_header(values, source_grid, grid, "scan", nearest)
    assert (
        np.asarray(output).dtype == output.dtype == (dtype if nearest else np.float32)
    )
    np.testing.assert_allclose(output, sitk.GetArrayFromImage(expected), rtol=1e-5)
    by_slice = np.stack([output[:, y] for y in range(grid.shape[1])], axis=1)
    np.testing.assert_array_equal(by_slice, output)


def test_uint32_labels_are_preserved_exactly():
    labels = 2**32 - 1 - make_unique_values(dtype=np.uint32)
    source_grid, grid = (
        Grid(labels.shape, make_z_translation(mm), IDENTITY_ORIENTATION)
        for mm in (0, 1)
    )
    output = np.asarray(
        resample_by_header(labels, source_grid, grid, "atlas", nearest=True)
    )
    np.testing.assert_array_equal(output[:-1], labels[1:])
    assert not output[-1].any()


def test_oblique_slice_reads_bounded_source_regions(monkeypatch):
    values, sizes = make_unique_values((40, 40, 40), np.float32), []

    def record_read(region):
        sizes.append(values[region].size)
        return values[region]

    source_grid = Grid(values.shape, np.eye(4), IDENTITY_ORIENTATION)
    grid = Grid(
        values.shape,
        make_affine((30, 20, 0), (1, 1, 1), (0, 10, 0)),
        IDENTITY_ORIENTATION,
    )
    output = resample_by_header(
        Raster(record_read, values.shape, values.dtype, (8, 8, 8)),
        source_grid,
        grid,
        "scan",
    )
    assert (output.chunk_shape, sizes) == ((8, 8, 8), [])
    expected = output[10]
    monkeypatch.setattr(resample, "BUFFER_VOXELS", 1000)
    np.testing.assert_array_equal(output[10], expected)
    assert sizes[0] > 1000 >= max(sizes[1:])


@pytest.fixture
def load_pair(tmp_path):
    """Return a function that loads a fixed scan with a second, given as (values,
    affine).
    """
    first = save_nifti(tmp_path / "t1.nii", make_unique_values())
    return lambda *other: mr.load(first, save_nifti(tmp_path / "t2.nii", *other))


def test_ras_with_las_and_tiny_shifts_need_no_resampling(load_pair):
    las = nib.affines.from_matvec(np.diag([-1, 1, 1]), [11, 0, 0])
    for other in (
        (make_unique_values()[::-1], las),
        (make_unique_values(), make_z_translation(1e-5)),
    ):
        volume = load_pair(*other)
        assert (volume.notes, volume["t2"].dtype) == ((), np.int16)
        np.testing.assert_array_equal(volume["t2"], volume["t1"])


def test_thicker_slices_are_interpolated_with_a_note(load_pair):
    volume, t1 = (
        load_pair(make_unique_values()[..., ::2], np.diag([1, 1, 2, 1])),
        make_unique_values().T,
    )
    assert "'t2' was resampled" in volume.notes[0]
    np.testing.assert_array_equal(volume["t2"][::2], t1[::2])
    np.testing.assert_array_equal(volume["t2"][1], (t1[0] + t1[2]) / 2)


def test_translated_channel_is_resampled_by_header(load_pair):
    volume = load_pair(make_unique_values(), make_z_translation(5))
    np.testing.assert_array_equal(volume["t2"][5:], make_unique_values().T[:3])
    labels = np.asarray(mr.cluster(volume, mr.KMeans(n_clusters=2), mask="none").labels)
    assert labels[5:].all()
    assert not labels[:5].any()


def test_alignment_error_describes_both_grids(load_pair):
    with pytest.raises(InputError, match=r"'t2' .*500\.0.* does not overlap .*12x10x8"):
        load_pair(make_unique_values(), make_z_translation(500))
    with pytest.raises(InputError, match=r"8x10x12.*2x2x2.*cannot be aligned"):
        resample_by_header(
            make_unique_values(),
            Grid.from_spacing((12, 10, 8)),
            Grid.from_spacing((2, 2, 2)),
            "mask",
        )
