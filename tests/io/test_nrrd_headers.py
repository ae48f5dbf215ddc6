"""NRRD headers are read as ITK reads them, or refused."""

import numpy as np
import pytest
import SimpleITK as sitk

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError

DIRECTIONS = "space directions: (1,0,0) (0,2,0) (0,0,3)"


def write_nrrd(path, geometry, endian="Endian: BIG"):
    lines = ["NRRD0005", "Type: Short", "DIMENSION: 3", "Sizes: 4 5 6", "encoding: RAW"]
    header = "\n".join([*lines, endian, geometry, "\n"])
    path.write_bytes(header.encode() + np.arange(120, dtype=">i2").tobytes())
    return path


@pytest.mark.parametrize(
    "geometry",
    [
        "spacings: -2 3 4",
        "spacings: 2 3 4\naxis mins: 5 6 7",
        "spacings: 2 3 4\naxismins: 5 6 7\naxis maxs: 15 16 17",
        "spacings: -2 3 -4\nAxis Mins: 5 6 7\ncenters: cell NODE ???",
        "spacings: -2 3 4\nspacings:=9 9 9",
        "space dimension: 3\nspace origin: (1,2,3)",
        f"SPACE: Right-Anterior-Superior\n{DIRECTIONS.title()}\nSpace Origin: (1,2,3)",
        f"space: right anterior superior\n{DIRECTIONS}\nspace origin:=(1,2,3)",
        f"space: LeftAnteriorSuperior\n{DIRECTIONS}\nspaceorigin: (nan,nan,nan)",
    ],
)
def test_values_and_grid_match_itk(tmp_path, geometry):
    path = write_nrrd(tmp_path / "a.nrrd", geometry)
    sitk.WriteImage(sitk.ReadImage(path), tmp_path / "itk.nii")
    volume, expected = mr.load(path), mr.load(tmp_path / "itk.nii")
    np.testing.assert_allclose(volume.grid.affine, expected.grid.affine, atol=1e-5)
    np.testing.assert_array_equal(volume["a"], expected["itk"])


@pytest.mark.parametrize(
    ("geometry", "endian", "field"),
    [
        ("spacings: 1 1 1", "endian: middle", "endian"),
        ("spacings: 1 1 1", "# no byte order", "endian"),
        ("axis mins: 5 6 7\naxis maxs: 15 16 17", "endian: big", "spacings"),
        ("spacings: 2 3 4\naxis mins: 5 nan 7", "endian: big", "axis mins"),
        ("spacings: 2 3 4\nspace: RAS\nspace origin: (1,2,3)", "endian: big", "space"),
    ],
)
def test_incomplete_header_is_refused(tmp_path, geometry, endian, field):
    with pytest.raises(InputError, match=rf"a\.nrrd.*'{field}"):
        mr.load(write_nrrd(tmp_path / "a.nrrd", geometry, endian))
