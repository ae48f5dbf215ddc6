"""Which reader napari selects for a dropped file, and the resulting layers."""

import numpy as np
import pytest
import tifffile
import zarr
from image_files import make_affine, make_unique_values, save_dicom
from napari.components import ViewerModel
from napari.errors import NoAvailableReaderError
from napari.utils import notifications
from npe2 import PluginManager
from PIL import Image
from pydicom.fileset import FileSet

import napari_mrclust as mr

pytestmark = pytest.mark.usefixtures("plugins")


def write_imagej_stack(path, values, axes):
    metadata = {"axes": axes, "spacing": 3, "unit": "mm"}
    tifffile.imwrite(path, values, imagej=True, resolution=(2, 2), metadata=metadata)
    return path


def open_layer(path):
    (layer,) = ViewerModel().open(str(path), plugin=None)
    assert layer.source.reader_plugin == "napari"
    return layer


@pytest.mark.parametrize(
    "suffix", ["tif", "TIFF", "ome.tif", "png", "jpg", "jpeg", "bmp", "pgm", "h264"]
)
def test_only_the_builtin_reader_matches(suffix):
    readers = PluginManager.instance().iter_compatible_readers([f"scan_01.{suffix}"])
    assert {reader.plugin_name for reader in readers} == {"napari"}


@pytest.mark.parametrize(
    ("axes", "shape"), [("YX", (10, 8)), ("ZYX", (6, 10, 8)), ("ZCYX", (6, 2, 10, 8))]
)
def test_tiff_layer_has_the_files_channels_and_spacing(tmp_path, axes, shape):
    path = write_imagej_stack(
        tmp_path / "a.tif", make_unique_values(shape, np.uint16), axes
    )
    volume, expected = mr.from_layers(open_layer(path)), mr.load(path)
    assert volume.spacing == (3, 0.5, 0.5)
    assert volume.names == expected.names
    for name in volume.names:
        np.testing.assert_array_equal(volume[name], expected[name])


def test_user_scale_overrides_tiff_spacing(tmp_path):
    path = write_imagej_stack(
        tmp_path / "a.tif", make_unique_values(dtype=np.uint16), "ZYX"
    )
    layer = open_layer(path)
    layer.scale = (4, 2, 2)
    assert mr.from_layers(layer).spacing == (4, 2, 2)


def test_uncalibrated_mask_layer_stays_on_calibrated_tiff(tmp_path):
    values = make_unique_values(dtype=np.uint16)
    image = open_layer(write_imagej_stack(tmp_path / "a.tif", values, "ZYX"))
    tifffile.imwrite(tmp_path / "mask.tif", (values > 300).astype(np.uint8))
    result = mr.cluster(image, "kmeans", mask=open_layer(tmp_path / "mask.tif"))
    np.testing.assert_array_equal(np.asarray(result.labels) > 0, values > 300)


def test_png_and_zarr_layers_keep_their_values(tmp_path):
    values = make_unique_values((40, 48, 3), np.uint8)
    Image.fromarray(values).save(tmp_path / "a.png")
    volume = mr.from_layers(open_layer(tmp_path / "a.png"))
    np.testing.assert_array_equal(volume["blue"], values[None, ..., 2])
    zarr.create_array(tmp_path / "b.zarr", data=make_unique_values())
    (layer,) = ViewerModel().open(str(tmp_path / "b.zarr"), plugin="napari")
    np.testing.assert_array_equal(mr.from_layers(layer)["b"], make_unique_values())


@pytest.mark.parametrize(
    "name", ["IM0", "I.001", "1.2.840.7", "A1B2C3D4E5", "DICOMDIR"]
)
def test_dicom_file_without_suffix_opens(tmp_path, name):
    files = save_dicom(tmp_path, make_unique_values(), make_affine(), "x")
    if name == "DICOMDIR":
        FileSet().write(tmp_path)
    else:
        files[0].rename(tmp_path / name)
    (layer,) = ViewerModel().open(str(tmp_path / name), plugin=None)
    assert layer.name == "scan"
    assert layer.data.shape == (8 if name == "DICOMDIR" else 1, 10, 12)


def test_unknown_suffix_has_no_reader(tmp_path):
    (tmp_path / "a.geojson").write_text("{}")
    with pytest.raises(NoAvailableReaderError):
        ViewerModel().open(str(tmp_path / "a.geojson"), plugin=None)


def test_damaged_series_warns_and_other_series_open(tmp_path, monkeypatch):
    save_dicom(
        tmp_path / "a", make_unique_values(), make_affine(), SeriesDescription="t2"
    )
    save_dicom(tmp_path / "b", make_unique_values(), make_affine(), number=2)[
        3
    ].unlink()
    warnings = []
    monkeypatch.setattr(notifications, "show_warning", warnings.append)
    layers = ViewerModel().open(str(tmp_path), plugin="napari-mrclust")
    assert [layer.name for layer in layers] == ["t2"]
    assert "'scan' has slices missing" in warnings[0]
