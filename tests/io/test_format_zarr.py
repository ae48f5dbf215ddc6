"""Reading OME-Zarr from other programs, and the validity of written stores."""

import numcodecs
import numpy as np
import pytest
import yaozarrs
import zarr
from image_files import edit_json, make_affine, make_unique_values, save_zarr
from skimage.measure import block_reduce
from zarr.codecs import BloscCodec, BytesCodec

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.core.grid import Grid
from napari_mrclust.io.axes import IDENTITY_ORIENTATION
from napari_mrclust.io.images import can_read, write_image


def edit_ome(path, change):
    edit_json(path / "zarr.json", lambda meta: change(meta["attributes"]["ome"]))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_levels_axes_and_scales_are_read(tmp_path, version):
    values = make_unique_values((1, 2, 8, 10, 12))
    levels = [values, values[..., ::2, ::2, ::2]]
    geometry = {"scale": [1, 1, 3, 2, 1], "shift": [0, 0, 7, 8, 9]}
    path = save_zarr(
        tmp_path / "a",
        levels,
        "tczyx",
        version=version,
        chunks=(1, 1, 4, 5, 6),
        **geometry,
    )
    assert can_read(path)
    volume = mr.load(path)
    assert volume.names == ("a 1", "a 2")
    assert (volume.spacing, volume.grid.origin) == ((3, 2, 1), (7, 8, 9))
    assert volume["a 2"].chunk_shape == (4, 5, 6)
    np.testing.assert_array_equal(volume["a 2"], values[0, 1])
    np.testing.assert_array_equal(volume.pyramid["a 2"][0], levels[1][0, 1])
    assert "does not say how the subject lay" in volume.notes[0]


def test_units_orientation_and_channel_names_are_read(tmp_path):
    values = make_unique_values((2, 4, 5, 6))
    path = save_zarr(tmp_path / "a.ome.zarr", [values], "czyx", [1, 500, 250, 100])
    directions = ["inferior-to-superior", "anterior-to-posterior", "right-to-left"]

    def add_metadata(ome):
        ome["omero"] = {"channels": [{"label": "T1"}, {"label": "T2"}]}
        for axis, value in zip(
            ome["multiscales"][0]["axes"][1:], directions, strict=True
        ):
            axis["unit"] = "micrometer"
            axis["orientation"] = {"type": "anatomical", "value": value}

    edit_ome(path, add_metadata)
    volume = mr.load(path)
    assert (volume.names, volume.notes) == (("T1", "T2"), ())
    assert volume.spacing == pytest.approx((0.5, 0.25, 0.1))
    np.testing.assert_array_equal(volume["T2"], values[1, :, ::-1, ::-1])


def test_2d_sharded_and_non_ome_arrays_open(tmp_path):
    flat = save_zarr(
        tmp_path / "flat.zarr",
        [make_unique_values((8, 8))],
        "yx",
        chunks=(2, 2),
        shards=(4, 8),
    )
    assert mr.load(flat)["flat"].chunk_shape == (1, 4, 8)
    zarr.create_array(tmp_path / "bare.zarr", data=make_unique_values())
    np.testing.assert_array_equal(
        mr.load(tmp_path / "bare.zarr")["bare"], make_unique_values()
    )


def test_only_requested_chunks_are_read(tmp_path):
    path = save_zarr(tmp_path / "a.zarr", [make_unique_values()], chunks=(6, 10, 8))
    (path / "s0/c/1/0/0").write_bytes(b"damaged")
    array = mr.load(path)["a"]
    np.testing.assert_array_equal(array[:6], make_unique_values()[:6])
    with pytest.raises(InputError, match=r"a\.zarr"):
        array[6]


def test_unsafe_stores_are_refused(tmp_path):
    path = save_zarr(tmp_path / "a.zarr", [make_unique_values()], version="0.4")
    edit_json(
        path / "s0/.zarray", lambda meta: meta.update(compressor={"id": "pickle"})
    )
    with pytest.raises(InputError, match="pickle"):
        mr.load(path)
    edit_json(
        path / "s0/.zarray",
        lambda meta: meta.update(compressor=None, chunks=[4000] * 3),
    )
    with pytest.raises(InputError, match="has chunks of"):
        mr.load(path)
    path = save_zarr(tmp_path / "b.zarr", [make_unique_values()])
    edit_ome(
        path,
        lambda ome: ome["multiscales"][0]["datasets"][0].update(path="../a.zarr/s0"),
    )
    with pytest.raises(InputError, match="outside its directory"):
        mr.load(path)


@pytest.mark.parametrize("labels", [True, False])
def test_written_levels_are_valid_and_aligned(tmp_path, labels):
    shape = (21, 259, 420)
    values = (
        make_unique_values(shape, np.uint8)
        if labels
        else make_unique_values((2, *shape), np.float32)
    )
    grid = Grid(
        shape, make_affine((0, 0, 0), (1, 1, 3), (4, 5, 6)), IDENTITY_ORIENTATION
    )
    path = tmp_path / "a.ome.zarr"
    write_image(path, values, grid, labels)
    yaozarrs.validate_zarr_store(str(path))
    group = zarr.open_group(path, mode="r")
    levels = group.attrs["ome"]["multiscales"][0]["datasets"]
    expected, total = values, np.ones(3)
    # Thick slices are not halved until the other axes have caught up.
    for level, step in zip(levels, [(1, 1, 1), (1, 2, 2), (2, 2, 2)], strict=True):
        total *= step
        if labels:
            expected = expected[:: step[0], :: step[1], :: step[2]]
        else:
            expected = block_reduce(expected, (1, *step), np.nanmean, cval=np.nan)
        np.testing.assert_allclose(group[level["path"]], expected, rtol=1e-6)
        scale, shift = level["coordinateTransformations"]
        np.testing.assert_allclose(scale["scale"][-3:], total * (3, 1, 1))
        centre = (6, -5, -4) + (not labels) * (total - 1) / 2 * (3, 1, 1)
        np.testing.assert_allclose(shift["translation"][-3:], centre)
    assert {len(coarser) for coarser in mr.load(path).pyramid.values()} == {2}


def test_worker_processes_write_the_same_files(tmp_path):
    from distributed import Client

    source = save_zarr(
        tmp_path / "in.zarr", [make_unique_values((70, 200, 200))], chunks=(32, 64, 64)
    )
    volume = mr.load(source)

    def write_and_read_files(directory):
        write_image(directory / "a.ome.zarr", volume["in"], volume.grid)
        write_image(directory / "a.nrrd", volume["in"], volume.grid)
        files = [p for p in directory.rglob("*") if p.is_file()]
        return {p.relative_to(directory): p.read_bytes() for p in files}

    local = write_and_read_files(tmp_path / "local")
    with Client(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ):
        assert write_and_read_files(tmp_path / "remote") == local


def test_version_0_6_keeps_spacing_and_origin(tmp_path):
    path = save_zarr(
        tmp_path / "a.zarr", [make_unique_values()], "zyx", [3, 2, 1], [7, 8, 9]
    )

    def upgrade_metadata(ome):
        ome["version"], image = "0.6", ome["multiscales"][0]
        axes = [axis | {"unit": "centimeter"} for axis in image.pop("axes")]
        image["coordinateSystems"] = [{"name": "intrinsic", "axes": axes}]
        level = image["datasets"][0]
        step = {
            "type": "sequence",
            "input": {"path": level["path"]},
            "output": {"name": "intrinsic"},
            "transformations": level["coordinateTransformations"],
        }
        level["coordinateTransformations"] = [step]

    edit_ome(path, upgrade_metadata)
    grid = mr.load(path).grid
    assert (grid.spacing, grid.origin) == ((30, 20, 10), (70, 80, 90))


@pytest.mark.parametrize("labels", [True, False])
def test_corrupted_chunk_fails_its_checksum(tmp_path, labels):
    path = tmp_path / "a.ome.zarr"
    write_image(
        path,
        make_unique_values(),
        Grid.from_spacing(make_unique_values().shape),
        labels,
    )
    data = bytearray((chunk := path / "0/c/0/0/0").read_bytes())
    data[len(data) // 2] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(InputError, match="cannot be read"):
        np.asarray(mr.load(path)["a"])


def test_written_chunks_are_few_and_barely_padded(tmp_path):
    values, path = np.ones((181, 217, 181), np.uint8), tmp_path / "a.ome.zarr"
    write_image(path, values, Grid.from_spacing(values.shape), labels=True)
    array = zarr.open_array(path / "0")
    assert array.nchunks <= 8
    assert array.nchunks * np.prod(array.chunks) < 1.1 * values.size


def write_sparse_array(path, **layout):
    """Write an array whose chunks overhang its edges, without the first chunks."""
    layout = {"dtype": "u2", "fill_value": 7, **layout}
    array = zarr.create_array(path, shape=(11, 12, 13), chunks=(4, 5, 6), **layout)
    array[4:] = np.random.default_rng(0).integers(0, 255, (7, 12, 13))
    return array


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"compressors": [BloscCodec()], "serializer": BytesCodec(endian="big")},
        {"shards": (8, 10, 6)},
        {"zarr_format": 2, "dtype": ">i2", "compressors": numcodecs.Blosc()},
        {"zarr_format": 2, "fill_value": None, "order": "F"},
        {"zarr_format": 2, "dtype": "f4", "fill_value": np.nan},
    ],
)
def test_layouts_with_missing_chunks_match_zarr(layout, tmp_path):
    expected = write_sparse_array(path := tmp_path / "a.zarr", **layout)
    channel = mr.load(path)["a"]
    for key in (np.s_[:], np.s_[4:8, 5:10, 6:12], np.s_[3:9, 4:12, 12:13], np.s_[5]):
        assert channel[key].dtype.isnative
        np.testing.assert_array_equal(channel[key], expected[key])


@pytest.mark.parametrize("size", [0, 100, 242])
def test_a_chunk_of_the_wrong_size_is_refused(size, tmp_path):
    write_sparse_array(path := tmp_path / "a.zarr", compressors=[BloscCodec()])
    data = numcodecs.Blosc().encode(bytes(size)) if size else b""
    (path / "c/1/1/1").write_bytes(data)
    with pytest.raises(mr.InputError, match=r"a\.zarr"):
        mr.load(path)["a"][4:8, 5:10, 6:12]
