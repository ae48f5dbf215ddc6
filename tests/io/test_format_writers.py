"""The contract of every writer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_files import (
    AFFINE_WRITERS,
    ALL_ORIENTATIONS,
    assert_voxels_match,
    make_affine,
    make_unique_values,
    read_with_itk,
    reorient_array,
    write_test_image,
)

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.core.grid import Grid
from napari_mrclust.core.raster import Raster
from napari_mrclust.io.images import WRITE_SUFFIXES, write_image


@pytest.mark.parametrize("suffix", WRITE_SUFFIXES)
def test_all_48_orientations_load_as_sar_and_save_in_source_order(tmp_path, suffix):
    xyz = np.zeros((5, 6, 7), np.uint8)
    xyz[-1, 0, -1] = 1  # right, posterior, superior
    for orientation in ALL_ORIENTATIONS:
        stored, affine = reorient_array(xyz, make_affine(), orientation)
        AFFINE_WRITERS["one.nii.gz"](tmp_path / "in.nii.gz", stored, affine)
        volume = mr.load(tmp_path / "in.nii.gz")
        assert np.argwhere(volume["in"]).tolist() == [[6, 0, 4]]
        path = tmp_path / f"out{suffix}"
        write_image(path, volume["in"], volume.grid, labels=True)
        if suffix == ".ome.zarr":  # it remembers the order, for the next format
            reloaded, path = mr.load(path), tmp_path / "again.nrrd"
            write_image(path, reloaded["out"], reloaded.grid)
        values, itk_affine = read_with_itk(path)
        np.testing.assert_array_equal(values, stored)
        np.testing.assert_allclose(itk_affine, affine, atol=1e-4)


@pytest.mark.parametrize("suffix", WRITE_SUFFIXES)
@given(
    shape=st.tuples(*[st.integers(1, 9)] * 3),
    count=st.integers(0, 3),
    dtype=st.sampled_from(["?", "u1", "i1", ">i2", "u2", "i4", "i8", "f2", "f4", "f8"]),
    orientation=st.sampled_from(ALL_ORIENTATIONS),
    degrees=st.tuples(*[st.integers(-20, 20)] * 3),
)
def test_written_array_round_trips(
    tmp_path_factory, suffix, shape, count, dtype, orientation, degrees
):
    values = (make_unique_values((*shape[::-1], max(count, 1))) % 101).astype(dtype).T
    grid = Grid(shape, make_affine(degrees), orientation)
    path = tmp_path_factory.mktemp("written") / f"map{suffix}"
    write_image(path, values if count else values[0], grid)
    volume = mr.load(path)
    assert volume.grid.matches(grid)
    np.testing.assert_array_equal(
        list(map(np.asarray, volume.channels.values())), values
    )
    if suffix != ".ome.zarr" and min(shape) > 1:
        itk_values, affine = read_with_itk(path)
        assert_voxels_match(
            volume,
            itk_values[..., -1] if count > 1 else itk_values.squeeze(),
            affine,
            -1,
        )


@pytest.mark.parametrize("suffix", WRITE_SUFFIXES)
def test_writing_is_reproducible_and_atomic(tmp_path, suffix):
    def read_files():
        return {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()}

    def raise_error(region):
        raise InputError("The source is gone.")

    values, path = (
        make_unique_values((3, 140, 150), np.float32),
        tmp_path / f"map{suffix}",
    )
    grid = Grid.from_spacing(values.shape)
    write_image(path, values, grid)
    first = read_files()
    write_image(path, values, grid)
    assert read_files() == first
    with pytest.raises(InputError, match="gone"):
        write_image(
            path, Raster(raise_error, values.shape, values.dtype, (1, 1, 1)), grid
        )
    assert read_files() == first


@pytest.mark.parametrize("suffix", WRITE_SUFFIXES)
@pytest.mark.parametrize(
    "unit", [(1, 1, 1, 1), (2, 1, 1, 1), (1, 45, 45, 45), (1, 1, 200, 200)]
)
def test_writing_computes_each_voxel_once_in_tiles(tmp_path, suffix, unit):
    shape, computed = (2, 135, 200, 200), []

    def compute_tile(region):
        computed.append(np.ones([s.stop - s.start for s in region], np.float32))
        assert all(s.start % u == 0 for s, u in zip(region, unit, strict=True))
        return computed[-1]

    array = Raster(compute_tile, shape, np.dtype(np.float32), unit)
    write_image(tmp_path / f"map{suffix}", array, Grid.from_spacing(shape[1:]))
    assert sum(tile.size for tile in computed) == array.size
    assert max(tile.size for tile in computed) <= array.size // 4


@pytest.mark.parametrize("suffix", WRITE_SUFFIXES)
@pytest.mark.parametrize("source", ["oblique", "dicom", "bare", "picture"])
def test_results_round_trip(tmp_path, head, suffix, source):
    xyz = head.volume["T1"].T[::2, ::2, ::2].astype(np.int16)
    if source == "bare":
        volume = mr.Volume.from_arrays(xyz, spacing=(3, -1, 2))
    elif source == "picture":
        volume = mr.load(write_test_image(tmp_path, "a.png"))
    else:
        name = "dicom" if source == "dicom" else "one.nii.gz"
        AFFINE_WRITERS[name](
            tmp_path / name, *reorient_array(xyz, make_affine(), ALL_ORIENTATIONS[29])
        )
        volume = mr.load(tmp_path / name)
    result = mr.cluster(volume, mr.KMeans(n_clusters=3), mask="none")
    result.save(tmp_path / "out", format=suffix)
    reloaded = mr.load_result(tmp_path / "out", volume if source == "bare" else None)
    assert reloaded.volume.grid.matches(volume.grid)
    np.testing.assert_array_equal(reloaded.labels, result.labels)
    np.testing.assert_allclose(reloaded.typicality, result.typicality, atol=1e-6)
    for file in (tmp_path / "out").rglob("*.*"):
        data = file.read_bytes() if file.is_file() else b""
        assert b"PID90210" not in data
        assert b"Doe^Jane" not in data


def test_wrong_shape_or_suffix_writes_nothing(tmp_path):
    grid = Grid.from_spacing((4, 3, 2))
    with pytest.raises(InputError, match="does not match grid shape"):
        write_image(tmp_path / "a.nii", np.zeros((2, 3, 4)), grid)
    with pytest.raises(InputError, match="should end in"):
        write_image(tmp_path / "a.mgz", np.zeros((4, 3, 2)), grid)
    assert not list(tmp_path.iterdir())
