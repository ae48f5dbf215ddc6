"""OME-Zarr exchanged with ngff-zarr and ITK, and its optional NGFF metadata."""

import itkwasm
import ngff_zarr
import numpy as np
import pytest
import SimpleITK as sitk
import zarr
from image_files import edit_json, make_unique_values, save_zarr
from pint import UnitRegistry

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.io.axes import find_unit_length
from napari_mrclust.io.images import write_image
from napari_mrclust.viewer.reader import read_layers

ORIENTATIONS = ["LPS", "RAS", "LAS", "PSR", "IRA"]


def make_itk_image(orientation):
    image = sitk.GetImageFromArray(make_unique_values())
    image.SetSpacing((1, 1.5, 3))
    image.SetOrigin((-20, 10, 5))
    return sitk.DICOMOrient(image, orientation)


def write_with_ngff_zarr(image, path, **options):
    wasm_image = itkwasm.Image(
        itkwasm.ImageType(3, itkwasm.IntTypes.Int16),
        origin=list(image.GetOrigin()),
        spacing=list(image.GetSpacing()),
        direction=np.reshape(image.GetDirection(), (3, 3)),
        size=list(image.GetSize()),
        data=sitk.GetArrayFromImage(image),
    )
    ngff_image = ngff_zarr.itk_image_to_ngff_image(wasm_image, **options)
    multiscales = ngff_zarr.to_multiscales(ngff_image, [])
    ngff_zarr.to_ngff_zarr(str(path), multiscales, version="0.4")
    return path


def read_with_ngff_zarr(path):
    ngff_image = ngff_zarr.from_ngff_zarr(str(path), validate=True).images[0]
    wasm_image = ngff_zarr.ngff_image_to_itk_image(ngff_image)
    image = sitk.GetImageFromArray(wasm_image.data)
    image.SetOrigin(wasm_image.origin)
    image.SetSpacing(wasm_image.spacing)
    image.SetDirection(np.ravel(wasm_image.direction).tolist())
    return image


def assert_overlays(image, expected):
    np.testing.assert_array_equal(
        sitk.GetArrayFromImage(sitk.Resample(image, expected, sitk.Transform(), 1)),
        sitk.GetArrayFromImage(expected),
    )


def convert_image(source_path, path):
    volume = mr.load(source_path)
    write_image(path, volume[volume.names[0]], volume.grid)
    return path


def edit_axes(path, **fields):
    def update_axes(metadata):
        for axis in metadata["attributes"]["ome"]["multiscales"][0]["axes"]:
            axis.update(fields)

    edit_json(path / "zarr.json", update_axes)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_written_image_overlays_source_in_itk(tmp_path, orientation):
    image = make_itk_image(orientation)
    sitk.WriteImage(image, tmp_path / "a.nii")
    path = convert_image(tmp_path / "a.nii", tmp_path / "a.ome.zarr")
    assert_overlays(read_with_ngff_zarr(path), image)
    assert mr.load(path).grid.matches(mr.load(tmp_path / "a.nii").grid)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_ngff_zarr_image_overlays_source(tmp_path, orientation):
    image = make_itk_image(orientation)
    path = write_with_ngff_zarr(image, tmp_path / "a.ome.zarr")
    assert_overlays(sitk.ReadImage(convert_image(path, tmp_path / "a.nii")), image)


def test_source_without_orientation_gives_output_without_orientation(tmp_path):
    image = make_itk_image("LPS")
    path = write_with_ngff_zarr(
        image, tmp_path / "a.ome.zarr", add_anatomical_orientation=False
    )
    for name in ("b.ome.zarr", "c.ome.zarr"):
        path = convert_image(path, tmp_path / name)
        assert_overlays(read_with_ngff_zarr(path), image)
    mr.cluster(path, "kmeans").save(tmp_path / "out", format="ome.zarr")
    mr.load_result(tmp_path / "out").save(tmp_path / "copy", format="ome.zarr")
    labels = read_with_ngff_zarr(tmp_path / "copy/labels.ome.zarr")
    assert labels.GetOrigin() == image.GetOrigin()
    assert labels.GetDirection() == image.GetDirection()


def test_every_ngff_unit_matches_pint():
    from ngff_zarr.v04.zarr_metadata import space_units

    registry = UnitRegistry()
    for unit in space_units:
        expected = registry.Quantity(1, unit).to("mm").magnitude
        assert find_unit_length(unit) == pytest.approx(expected, rel=1e-6, abs=0), unit


def test_unit_is_applied_or_refused(tmp_path):
    path = save_zarr(tmp_path / "a.zarr", [make_unique_values()], "zyx", [3, 2, 1])
    edit_axes(path, unit="angstrom")
    assert mr.load(path).spacing == pytest.approx((3e-7, 2e-7, 1e-7), abs=0)
    edit_axes(path, unit="furlong")
    with pytest.raises(InputError, match=r"a\.zarr.*'furlong'"):
        mr.load(path)


def test_second_bioformats2raw_series_must_be_selected(tmp_path):
    path = tmp_path / "a.zarr"
    zarr.create_group(path, attributes={"ome": {"bioformats2raw.layout": 3}})
    save_zarr(path / "0", [make_unique_values()])
    assert mr.load(path).names == ("a",)
    save_zarr(path / "1", [make_unique_values(seed=1)])
    with pytest.raises(InputError, match="holds 2 series"):
        mr.load(path)
    for volume in (mr.load(path / "1"), mr.load(path, channels="a series 1")):
        np.testing.assert_array_equal(
            volume[volume.names[0]], make_unique_values(seed=1)
        )
    assert [settings["name"] for _, settings, _ in read_layers(path)] == [
        "a",
        "a series 1",
    ]


def test_label_images_open_as_labels_layers_on_their_image(tmp_path):
    image = make_itk_image("LPS")
    path = write_with_ngff_zarr(image, tmp_path / "a.ome.zarr")
    zarr.create_group(path / "labels", zarr_format=2, attributes={"labels": ["cells"]})
    label_path = write_with_ngff_zarr(
        image, path / "labels/cells", add_anatomical_orientation=False
    )
    edit_json(label_path / ".zattrs", lambda ome: ome.update({"image-label": {}}))
    assert [kind for *_, kind in read_layers(path)] == ["image", "labels"]
    for group in (label_path, label_path.parent):
        assert [kind for *_, kind in read_layers(group)] == ["labels"]
        assert mr.load(group).grid.matches(mr.load(path).grid)


def test_label_image_is_not_a_channel_of_its_directory(tmp_path):
    volume = mr.Volume.from_arrays({"t1": make_unique_values()})
    write_image(tmp_path / "t1.ome.zarr", make_unique_values(), volume.grid)
    write_image(
        tmp_path / "cells.ome.zarr", make_unique_values(), volume.grid, labels=True
    )
    assert mr.load(tmp_path).names == ("t1",)
