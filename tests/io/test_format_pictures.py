"""Reading 2D pictures and TIFF stacks."""

import numpy as np
import pytest
import tifffile
from image_files import make_unique_values
from PIL import Image

import napari_mrclust as mr

RGB = make_unique_values((6, 9, 3), np.uint8)


def load_pixels(path):
    volume = mr.load(path)
    assert volume.color == (len(volume.names) == 3)
    return np.stack([np.asarray(a)[0] for a in volume.channels.values()], -1).squeeze()


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".ppm", ".tif"])
@pytest.mark.parametrize("values", [RGB, RGB[..., 0]], ids=["colour", "grey"])
def test_pixels_are_preserved(tmp_path, suffix, values):
    Image.fromarray(values).save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(load_pixels(tmp_path / f"a{suffix}"), values)


@pytest.mark.parametrize("suffix", [".png", ".pgm", ".tif"])
def test_16_bit_values_are_preserved(tmp_path, suffix):
    values = make_unique_values((6, 9), np.uint16) * 1000
    Image.fromarray(values).save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(load_pixels(tmp_path / f"a{suffix}"), values)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    values = np.kron(RGB[..., 0], np.ones((8, 8), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    Image.fromarray(values).save(tmp_path / f"a{suffix}", exif=exif)
    loaded = load_pixels(tmp_path / f"a{suffix}").astype(int)
    np.testing.assert_allclose(loaded, np.rot90(values, -1), atol=2)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize("grey", [False, True])
def test_a_palette_gives_its_colours(tmp_path, suffix, grey):
    palette = np.array([[9, 9, 9], [200, 200, 200] if grey else [200, 0, 50]], np.uint8)
    image = Image.fromarray(RGB[..., 0] % 2)
    image.putpalette(palette.tobytes())
    image.save(tmp_path / f"a{suffix}")
    expected = palette[RGB[..., 0] % 2]
    np.testing.assert_array_equal(
        load_pixels(tmp_path / f"a{suffix}"), expected[..., 0] if grey else expected
    )


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_transparent_pixels_are_black(tmp_path, suffix):
    path, alpha = tmp_path / f"a{suffix}", np.full((6, 9, 1), 255, np.uint8)
    alpha[:2] = 0
    Image.fromarray(np.dstack([RGB, alpha])).save(path)
    np.testing.assert_array_equal(load_pixels(path), RGB * (alpha > 0))
    assert "transparent" in mr.load(path).notes[0]
    Image.fromarray(np.dstack([0 * RGB, alpha])).save(path)
    np.testing.assert_array_equal(load_pixels(path), alpha[..., 0])


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "packbits"])
def test_pages_are_slices(tmp_path, compression):
    values = make_unique_values((4, 6, 9), np.uint16)
    first, *rest = map(Image.fromarray, values)
    first.save(
        tmp_path / "a.tif", save_all=True, append_images=rest, compression=compression
    )
    np.testing.assert_array_equal(mr.load(tmp_path / "a.tif")["a"], values)


def test_pages_that_were_added_one_by_one_are_slices(tmp_path):
    for plane in make_unique_values():
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    np.testing.assert_array_equal(
        mr.load(tmp_path / "a.tif")["a"], make_unique_values()
    )


@pytest.mark.parametrize("count", [3, 4, 5])
def test_short_stack_is_not_read_as_rgb(tmp_path, count):
    values = make_unique_values((count, 6, 9), np.float32)
    photometric = "rgb" if count < 5 else None  # tifffile's guess for such an array
    tifffile.imwrite(
        tmp_path / "a.tif",
        values,
        photometric=photometric,
        planarconfig="separate" if photometric else None,
    )
    np.testing.assert_array_equal(mr.load(tmp_path / "a.tif")["a"], values)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_hyperstacks_have_channels_and_voxel_sizes(tmp_path, kind):
    values = make_unique_values((4, 2, 6, 9), np.uint16)
    metadata = {"axes": "ZCYX", "spacing": 3000, "unit": "micron"}
    if kind == "ome":
        metadata = {"axes": "ZCYX", "PhysicalSizeZ": 3, "PhysicalSizeZUnit": "mm"}
        metadata |= {"PhysicalSizeY": 500, "PhysicalSizeX": 250}
    resolution = (1 / 250, 1 / 500)
    tifffile.imwrite(
        tmp_path / "a.tif",
        values,
        metadata=metadata,
        resolution=resolution,
        byteorder=">",
        **{kind: True},
    )
    volume = mr.load(tmp_path / "a.tif")
    assert volume.spacing == pytest.approx((3, 0.5, 0.25))
    np.testing.assert_array_equal(volume["a 2"], values[:, 1])


def test_the_signed_values_and_units_of_imagej_are_restored(tmp_path):
    values = make_unique_values() - 500
    metadata = {"axes": "ZYX", "cf": 0, "c0": -32768.0, "c1": 1.0}
    metadata |= {"unit": "inch", "zunit": "cm", "spacing": 0.3}
    stored = (values.astype(int) + 32768).astype(np.uint16)
    tifffile.imwrite(
        tmp_path / "a.tif", stored, imagej=True, resolution=(50, 50), metadata=metadata
    )
    volume = mr.load(tmp_path / "a.tif")
    np.testing.assert_array_equal(volume["a"], values)
    assert volume.spacing == pytest.approx((3, 0.508, 0.508))
