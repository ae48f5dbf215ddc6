"""The contract of every reader."""

import gzip
import pickle
import struct
import subprocess
import sys
import threading
import tracemalloc
import zlib
from itertools import product

import h5py
import nibabel as nib
import numpy as np
import pytest
import tifffile
from image_files import (
    AFFINE_WRITERS,
    ALL_ORIENTATIONS,
    ALL_WRITERS,
    assert_voxels_match,
    edit_json,
    make_affine,
    make_dicom_slice,
    make_unique_values,
    reorient_array,
    write_test_image,
)
from PIL import Image

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.core.raster import Raster
from napari_mrclust.io import decompression
from napari_mrclust.io.formats import FORMATS, get_format
from napari_mrclust.io.images import can_read, read_images

IN_MEMORY = ("packed", "gz", "png", "jpg", "pgm", "bmp", "dicom")


def find_data_file(directory):
    files = [p for p in directory.rglob("*") if p.is_file()]
    headers = (".json", ".mat", ".PAR")
    return max(
        (p for p in files if p.suffix not in headers), key=lambda p: p.stat().st_size
    )


def read_all(path):
    return [np.asarray(a) for v in read_images(path) for a in v.channels.values()]


def assert_refused(path, match=None):
    """Assert that reading fails with one line naming the file, in little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=match) as caught:
            read_all(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert str(path.parent) in str(caught.value)
    assert "\n" not in str(caught.value)
    assert peak < 2**25


def test_every_format_is_tested(tmp_path):
    tested = {get_format(tmp_path / name) for name in (*ALL_WRITERS, "a.dcm")}
    assert tested >= set(FORMATS)


@pytest.mark.parametrize("name", AFFINE_WRITERS)
@pytest.mark.parametrize("orientation", [13, 46])
def test_voxels_keep_scanner_positions(tmp_path, name, orientation):
    xyz, affine = reorient_array(
        make_unique_values(), make_affine(), ALL_ORIENTATIONS[orientation]
    )
    AFFINE_WRITERS[name](tmp_path / name, xyz, affine)
    assert can_read(tmp_path / name)
    (volume,) = read_images(tmp_path / name)
    assert_voxels_match(volume, xyz, affine)
    assert volume.shape == (8, 10, 12)
    assert volume.grid.is_anatomical
    assert volume.files == (tmp_path / name,)


@pytest.mark.parametrize("name", ALL_WRITERS)
def test_channels_slice_pickle_and_stay_on_disk(tmp_path, name):
    (array,) = mr.load(write_test_image(tmp_path, name)).channels.values()
    assert isinstance(array, np.ndarray) == any(word in name for word in IN_MEMORY)
    assert array.dtype.isnative
    box = np.s_[:3, 2:7, 3:5]
    copy = pickle.loads(pickle.dumps(array))
    np.testing.assert_array_equal(copy[box], np.asarray(array)[box])


@pytest.mark.parametrize("name", [n for n in ALL_WRITERS if "packed" in n or "gz" in n])
def test_large_compressed_files_spill_to_disk(tmp_path, monkeypatch, name):
    (expected,) = read_all(write_test_image(tmp_path, name))
    monkeypatch.setattr(decompression, "MAX_IN_MEMORY_INPUT_BYTES", 500)
    (array,) = mr.load(tmp_path / name).channels.values()
    assert isinstance(array, Raster)
    np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize(
    "name", [n for n in ALL_WRITERS if not n.endswith((".mhd", ".nhdr"))]
)
def test_special_characters_in_file_names(tmp_path, name):
    (expected,) = read_all(write_test_image(tmp_path, name))
    stem, odd = name.split(".")[0], "=1+1 it's Tête 頭"
    for file in list(tmp_path.iterdir()):
        suffix = file.name[len(stem) :]
        file.rename(tmp_path / (odd + suffix.upper()))
    volume = mr.load(tmp_path / (odd + name[len(stem) :].upper()))
    assert volume.names == (("scan",) if "dicom" in name else (odd,))
    np.testing.assert_array_equal(volume[volume.names[0]], expected)


@pytest.mark.parametrize("name", ALL_WRITERS)
def test_an_overwritten_file_gives_new_voxels_and_never_a_mixture(tmp_path, name):
    (old,) = mr.load(write_test_image(tmp_path, name)).channels.values()
    before = np.array(old)
    (after,) = read_all(write_test_image(tmp_path, name, make_unique_values(seed=1)))
    assert not np.array_equal(before, after)
    if isinstance(old, Raster):
        with pytest.raises(InputError, match="has changed since"):
            np.asarray(old)


@pytest.mark.parametrize("name", ALL_WRITERS)
@pytest.mark.parametrize("fraction", [0.1, 0.8])
def test_truncated_files_are_refused(tmp_path, name, fraction):
    path = write_test_image(tmp_path, name)
    file = find_data_file(tmp_path)
    if "dicom" in name:  # an empty file with no suffix is not known to be DICOM
        file = file.rename(file.with_suffix(".dcm"))
    file.write_bytes(file.read_bytes()[: int(fraction * file.stat().st_size)])
    assert_refused(path)


def write_oversized_header(directory, name, n):
    """Write a small file whose header states `n` cubed voxels."""
    path = write_test_image(directory, name)
    if name == "a.zarr":
        edit_json(path / "s0/zarr.json", lambda meta: meta.update(shape=[n] * 3))
        (path / "s0/c/0/0/0").unlink()
        return path
    if name == "dicom":
        data = make_dicom_slice(
            make_unique_values()[..., 0],
            make_affine(),
            0,
            Rows=n,
            Columns=n,
            NumberOfFrames=n,
        )
        data.save_as(path / "IM0", enforce_file_format=True)
        return path
    if name.endswith(".tif"):
        with tifffile.TiffFile(path, mode="r+") as file:
            for page, tag in product(file.pages, ("ImageWidth", "ImageLength")):
                page.tags[tag].overwrite(n)
        return path
    is_gzipped, text = name.endswith("gz"), f"{n} {n} {n}".encode()
    data = gzip.decompress(path.read_bytes()) if is_gzipped else path.read_bytes()
    before = data
    for code in ("<3h", "<3q", ">3i"):
        data = data.replace(struct.pack(code, 12, 10, 8), struct.pack(code, n, n, n))
    data = data.replace(b"12 10 8", text).replace(b" 12 10 ", b" %d %d " % (n, n))
    data = data.replace(b"40 24\n", b"%d %d\n" % (n, n))
    for axis, length in zip((b"x", b"y", b"z"), (12, 10, 8), strict=True):
        start = axis + b"space\0\0"
        data = data.replace(
            start + struct.pack(">i", length), start + struct.pack(">i", n)
        )
    if name == "a.png":
        head = data[12:16] + struct.pack(">2i", n, n) + data[24:29]
        data = data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]
    elif name in ("a.jpg", "a.bmp"):
        code, size = (">2H", (24, 40)) if name == "a.jpg" else ("<2i", (40, 24))
        data = data.replace(struct.pack(code, *size), struct.pack(code, n, n))
    assert data != before
    path.write_bytes(gzip.compress(data) if is_gzipped else data)
    return path


@pytest.mark.parametrize("n", [4000, 30000])
@pytest.mark.parametrize(
    "name",
    [n for n in ALL_WRITERS if n not in ("two.mnc", "packed.mnc", "packed dicom")],
)
def test_shape_exceeding_file_size_is_refused(tmp_path, name, n):
    assert_refused(write_oversized_header(tmp_path, name, n))


@pytest.mark.parametrize("storage", [{}, {"compression": "gzip"}])
def test_an_hdf5_image_that_was_never_filled_is_refused(tmp_path, storage):

    with h5py.File(write_test_image(tmp_path, "two.mnc"), "r+") as file:
        group = file["minc-2.0/image/0"]
        order = group.pop("image").attrs["dimorder"]
        image = group.create_dataset(
            "image", (4000,) * 3, "f4", chunks=(8,) * 3, **storage
        )
        image.attrs["dimorder"], image[0, 0, 0] = order, 1
    assert_refused(tmp_path / "two.mnc", "cut short")


@pytest.mark.parametrize(
    "name",
    [
        "one.nii.gz",
        "one.mnc",
        "a+orig.HEAD",
        "a.PAR",
        "a.nrrd",
        "a.mha",
        "dicom",
        "a.zarr",
    ],
)
def test_an_oversized_header_is_refused(tmp_path, monkeypatch, name):
    path = write_test_image(tmp_path, name)
    monkeypatch.setattr(decompression, "MAX_HEADER_BYTES", 200)
    assert_refused(path, "has a header of more than 200 bytes")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_oversized_exif_is_refused(tmp_path, monkeypatch, name):
    exif = Image.Exif()
    exif[0x010E] = "words " * 1000
    Image.fromarray(make_unique_values((9, 9), np.uint8)).save(
        tmp_path / name, exif=exif
    )
    monkeypatch.setattr(decompression, "MAX_HEADER_BYTES", 2000)
    assert_refused(tmp_path / name, "has a header of more than")
    assert read_all(write_test_image(tmp_path, name, make_unique_values((24, 100, 8))))


def test_libraries_import_lazily_and_error_names_missing_extra(tmp_path):
    names = {
        "dicom": "dicom",
        "a.zarr": "zarr",
        "a.nrrd": "formats",
        "two.mnc": "formats",
    }
    script = f"""
import sys
sys.modules.update(dict.fromkeys("pydicom zarr nrrd h5py tifffile PIL".split()))
from napari_mrclust.io.images import read_images, can_read
read_images({str(write_test_image(tmp_path, "one.nii.gz"))!r})
for path in {[str(write_test_image(tmp_path, name)) for name in names]!r}:
    assert can_read(path)
    try:
        read_images(path)
    except ValueError as error:
        print(error)
"""
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert [line.split(": ")[-1] for line in out.stdout.splitlines()] == [
        f'pip install "napari-mrclust[{extra}]"' for extra in names.values()
    ], out.stderr


@pytest.mark.parametrize("name", ["notes.txt", "absent.nii", "lonely.hdr"])
def test_other_files_are_refused_by_name(tmp_path, name):
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "lonely.hdr").write_bytes(nib.Nifti1Header().binaryblock)
    assert can_read(tmp_path / name) == (name != "notes.txt")
    assert_refused(tmp_path / name, name)


def test_no_thread_outlives_failed_load_with_live_traceback(tmp_path):
    for n in range(40):
        Image.fromarray(make_unique_values((9, 9 + (n == 2)), np.uint8)).save(
            tmp_path / f"{n}.png"
        )
    before = set(threading.enumerate())
    with pytest.raises(InputError, match="not slices of one volume") as caught:
        mr.load(tmp_path)
    assert caught.value.__traceback__
    assert set(threading.enumerate()) <= before


def test_links_keep_their_names_as_in_datalad(tmp_path, monkeypatch):
    (tmp_path / "annex").mkdir()
    study = tmp_path / "study"
    study.mkdir()
    for seed, name in enumerate(("t1", "t2", "mask")):
        stored = tmp_path / "annex" / f"MD5E-s{seed}--9f"
        values = (
            make_unique_values(seed=seed)
            if seed < 2
            else (make_unique_values() > 200).astype("u1")
        )
        write_test_image(tmp_path, "one.nii.gz", values).rename(stored)
        (study / f"{name}.nii.gz").symlink_to(stored)
    volume = mr.load(study / "t1.nii.gz", study / "t2.nii.gz")
    assert volume.names == mr.load(study).names == ("t1", "t2")
    result = mr.cluster(volume, mr.KMeans(n_clusters=2), mask=study / "mask.nii.gz")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(result.script(), namespace)
    np.testing.assert_array_equal(namespace["result"].labels, result.labels)
    result.save(tmp_path / "saved")
    reloaded = mr.load_result(tmp_path / "saved").volume
    np.testing.assert_array_equal(reloaded["t2"], volume["t2"])
