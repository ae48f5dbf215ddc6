"""The variants of NRRD and MetaImage."""

import gzip
import warnings
from contextlib import suppress

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from image_files import (
    LPS,
    assert_voxels_match,
    make_affine,
    make_unique_values,
    to_itk,
    write_test_image,
)

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("join", [sitk.Compose, sitk.JoinSeries])
@pytest.mark.parametrize("compress", [False, True])
def test_vectors_and_fourth_axes_are_channels(tmp_path, suffix, join, compress):
    affine = make_affine((100, 0, 80))
    images = [to_itk(make_unique_values(seed=seed), affine) for seed in (0, 1)]
    sitk.WriteImage(join(images), tmp_path / f"a{suffix}", compress)
    volume = mr.load(tmp_path / f"a{suffix}")
    assert volume.names == ("a 1", "a 2")
    assert_voxels_match(volume, make_unique_values(seed=1), affine, 1)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_2d_image_is_one_slice(tmp_path, suffix, compress):
    affine = make_affine((0, 0, 20), (2, 3, 1), (4, 5, 0))
    sitk.WriteImage(
        to_itk(make_unique_values(), affine)[:, :, 0], tmp_path / f"a{suffix}", compress
    )
    assert_voxels_match(
        mr.load(tmp_path / f"a{suffix}"), make_unique_values()[:, :, :1], affine
    )


@pytest.mark.parametrize(
    ("encoding", "space", "signs"),
    [
        ("raw", "right-anterior-superior", (1, 1, 1)),
        ("gzip", "LAS", (-1, 1, 1)),
        ("bzip2", "RAS", (1, 1, 1)),
        ("ascii", "left-posterior-superior", (-1, -1, 1)),
    ],
)
def test_nrrd_encodings_and_spaces(tmp_path, encoding, space, signs):
    axes = (np.diag([*signs, 1]) @ make_affine())[:3].T
    header = {"space": space, "space directions": axes[:3], "space origin": axes[3]}
    nrrd.write(
        str(tmp_path / "a.nrrd"),
        make_unique_values(dtype=">i2"),
        header | {"encoding": encoding},
    )
    assert_voxels_match(
        mr.load(tmp_path / "a.nrrd"), make_unique_values(), make_affine()
    )


def test_nrrd_without_a_space_keeps_its_axes_and_colour(tmp_path):
    values = make_unique_values((4, 5, 6), np.uint8)
    header = {"kinds": ["RGBA-color", "space", "space"], "spacings": [np.nan, 2, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), values, header)
    volume = mr.load(tmp_path / "a.nrrd")
    assert (volume.color, volume.grid.in_scanner_space, volume.spacing) == (
        True,
        False,
        (1, 3, 2),
    )
    np.testing.assert_array_equal(volume["blue"], values[2].T[None])


NRRD = (
    "NRRD0004\ntype: short\ndimension: 3\nsizes: 12 10 8\nendian: big\nencoding: raw\n"
)
META = "DimSize = 12 10 8\nElementType = MET_SHORT\nElementByteOrderMSB = True\n"


@pytest.mark.parametrize(
    ("name", "text", "affine"),
    [
        ("a.nhdr", NRRD + "line skip: 1\nbyte skip: 2\ndata file: a.bin\n", np.eye(4)),
        ("a.nhdr", NRRD + "byte skip: -1\ndatafile: a.bin\n", np.eye(4)),
        ("a.mhd", META + "HeaderSize = 6\nElementDataFile = a.bin\n", LPS),
        ("a.mhd", META + "HeaderSize = -1\nElementDataFile = a.bin\n", LPS),
    ],
    ids=["skips", "nrrd at the end", "header size", "meta at the end"],
)
def test_detached_headers_skip_to_their_voxels(tmp_path, name, text, affine):
    (tmp_path / name).write_text(text)
    (tmp_path / "a.bin").write_bytes(
        b"abc\nde" + make_unique_values(dtype=">i2").tobytes("F")
    )
    assert_voxels_match(mr.load(tmp_path / name), make_unique_values(), affine)
    (tmp_path / "a.bin").unlink()
    with pytest.raises(InputError, match=r"needs 'a\.bin' beside it"):
        mr.load(tmp_path / name)


@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
def test_a_header_finds_voxels_whose_name_has_an_accent(tmp_path, suffix):
    sitk.WriteImage(
        to_itk(make_unique_values(), make_affine()), tmp_path / f"Tête{suffix}"
    )
    assert_voxels_match(
        mr.load(tmp_path / f"Tête{suffix}"), make_unique_values(), make_affine()
    )


def make_nrrd_header(*lines):
    start = ["NRRD0004", "type: short", "dimension: 3", "sizes: 12 10 8"]
    return "\n".join([*start, "endian: little", *lines, "\n"])


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize(
    "lines",
    [
        ("spacings: 50 60 0.2", 'units: "um" "\u00b5m" "cm"'),
        (
            "space: RAS",
            "space directions: (50,0,0) (0,60,0) (0,0,2)",
            'space units: "microns" "\u00b5m" "mm"',
        ),
    ],
)
def test_nrrd_units_apply_in_either_encoding(tmp_path, lines, encoding):
    header = make_nrrd_header("encoding: raw", "content: T\u00eate", *lines).encode(
        encoding
    )
    (tmp_path / "a.nrrd").write_bytes(header + make_unique_values().tobytes("F"))
    assert mr.load(tmp_path / "a.nrrd").spacing == pytest.approx((2, 0.06, 0.05))


def test_a_latin_1_metaimage_finds_its_voxels(tmp_path):
    text = (
        write_test_image(tmp_path, "a.mhd")
        .read_text()
        .replace("a.raw", "T\u00eate.raw")
    )
    (tmp_path / "a.mhd").write_bytes(f"Comment = \u00e9\n{text}".encode("latin-1"))
    (tmp_path / "a.raw").rename(tmp_path / "T\u00eate.raw")
    assert_voxels_match(
        mr.load(tmp_path / "a.mhd"), make_unique_values(), make_affine()
    )


@pytest.mark.parametrize("before", [b"", b"another header"])
def test_gzipped_nrrd_voxels_may_be_at_the_end(tmp_path, before):
    header = make_nrrd_header("encoding: gzip", "byte skip: -1").encode()
    body = gzip.compress(before + make_unique_values().tobytes("F"))
    (tmp_path / "a.nrrd").write_bytes(header + body)
    np.testing.assert_array_equal(
        mr.load(tmp_path / "a.nrrd")["a"], make_unique_values().T
    )


FUZZ_TOKENS = (
    b"0 -1 1 2 7 -3 1e308 1e-320 nan inf 99999999999 9223372036854775808 none () (1,2) "
    b'(nan,0,0) "" \xff\xfe \0 LIST %d . .. LOCAL True ascii bzip2 block list rgb-color'
).split()
OPTIONAL_FIELDS = {
    "nrrd": "byte skip,line skip,spacings,units,space units,data file,space dimension",
    "meta": "HeaderSize,ElementNumberOfChannels,ElementSize,CompressedData,Position",
}


def mutate_header(header, rng, kind):
    lines = header.splitlines()
    for _ in range(rng.integers(1, 4)):
        line_index, word = (
            rng.integers(len(lines)),
            FUZZ_TOKENS[rng.integers(len(FUZZ_TOKENS))],
        )
        words = lines[line_index].split(b" ")
        match rng.integers(6):
            case 0:
                del lines[line_index]
            case 1:
                lines[line_index] = lines[line_index][
                    : rng.integers(len(lines[line_index]) + 1)
                ]
            case 2:
                key = rng.choice(OPTIONAL_FIELDS[kind].split(",")).encode()
                sign = b": " if kind == "nrrd" else b" = "
                lines.insert(
                    line_index, key + sign + b" ".join([word] * rng.choice([1, 3]))
                )
            case 3:
                lines[line_index] += b" " + word
            case _:
                words[-rng.integers(1, min(len(words), 3) + 1)] = word
                lines[line_index] = b" ".join(words)
    return b"\n".join(lines) + b"\n"


@pytest.mark.parametrize(
    "name", ["a.nrrd", "packed.nrrd", "a.nhdr", "a.mha", "packed.mha", "a.mhd"]
)
def test_mutated_header_loads_or_raises_input_error(tmp_path, name):
    path, rng = (
        write_test_image(tmp_path, name),
        np.random.default_rng(list(name.encode())),
    )
    data, kind = path.read_bytes(), "nrrd" if ".n" in name else "meta"
    mark = b"\n\n" if kind == "nrrd" else b"LOCAL\n"
    end = data.find(mark) + len(mark) if mark in data else len(data)
    opened = 0
    for _ in range(250):
        path.write_bytes(mutate_header(data[:end], rng, kind) + data[end:])
        with warnings.catch_warnings(record=True) as seen, suppress(InputError):
            warnings.simplefilter("always")
            volume = mr.load(path)
            voxels = sum(np.asarray(array).size for array in volume.channels.values())
            assert 0 < voxels <= 4 * make_unique_values().size
            assert np.isfinite(volume.grid.affine).all()
            assert 0 < volume.grid.voxel_ml < np.inf
            opened += 1
        assert not [str(warning.message) for warning in seen]
    assert 0 < opened < 250
