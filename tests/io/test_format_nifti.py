"""NIfTI's many variants, and the other formats that nibabel knows."""

import gzip

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import save_nifti
from image_files import (
    assert_voxels_match,
    make_affine,
    make_unique_values,
    save_afni,
    save_minc2,
    save_parrec,
)
from isal import igzip

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.io import raw
from napari_mrclust.io.images import write_image


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize(
    ("shape", "names", "size"),
    [
        ((4, 5, 6, 1), ("a",), (6, 5, 4)),
        ((4, 5, 6, 3), ("a 1", "a 2", "a 3"), (6, 5, 4)),
        ((4, 5, 6, 1, 2), ("a 1", "a 2"), (6, 5, 4)),
        ((4, 5), ("a",), (1, 5, 4)),
    ],
)
def test_extra_axes_are_channels(tmp_path, suffix, shape, names, size):
    volume = mr.load(save_nifti(tmp_path / f"a{suffix}", make_unique_values(shape)))
    assert (volume.names, volume.shape) == (names, size)
    last = make_unique_values(shape).reshape(*size[::-1], -1)[..., -1]
    assert_voxels_match(volume, last, np.eye(4), -1)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_rgb_is_three_channels(tmp_path, suffix):
    colors = make_unique_values((4, 5, 2, 3), np.uint8)
    packed = colors.view([(band, "u1") for band in "RGB"])[..., 0]
    volume = mr.load(save_nifti(tmp_path / f"a{suffix}", packed, make_affine()))
    assert volume.color
    assert volume.names == ("red", "green", "blue")
    assert_voxels_match(volume, colors[..., 1], make_affine(), 1)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".hdr"])
def test_big_endian_values_are_rescaled(tmp_path, suffix):
    image = nib.Nifti1Image(
        make_unique_values(), make_affine(), nib.Nifti1Header(endianness=">")
    )
    image.set_data_dtype(np.int16)
    image.header.set_slope_inter(0.5, -7)
    if suffix == ".hdr":
        image = nib.Nifti1Pair(image.dataobj, make_affine(), image.header)
        image.header.set_slope_inter(0.5, -7)
    nib.save(image, tmp_path / f"a{suffix}")
    volume = mr.load(tmp_path / f"a{suffix}")
    assert volume["a"].dtype == np.float32
    assert_voxels_match(volume, make_unique_values() * 0.5 - 7, make_affine())
    write_image(tmp_path / "out.nii", volume["a"], volume.grid)
    np.testing.assert_array_equal(
        nib.load(tmp_path / "out.nii").dataobj, make_unique_values() / 2 - 7
    )


@pytest.mark.parametrize("codes", [(1, 4), (1, 0), (0, 2), (0, 0)])
@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_outputs_copy_the_geometry_and_nothing_else(tmp_path, kind, codes):
    image = kind(make_unique_values(), None)
    image.set_qform(make_affine((0, 90, 10)), codes[0])
    image.set_sform(make_affine((170, 0, 0)), codes[1])
    image.header.set_xyzt_units("micron")
    image.header["descrip"] = image.header["aux_file"] = b"Jane Doe"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Jane Doe"))
    nib.save(image, tmp_path / "in.nii")
    volume, source = mr.load(tmp_path / "in.nii"), nib.load(tmp_path / "in.nii")
    assert_voxels_match(
        volume, make_unique_values(), np.diag([1e-3] * 3 + [1]) @ source.affine
    )
    write_image(tmp_path / "out.nii", volume["in"], volume.grid, labels=True)
    out = nib.load(tmp_path / "out.nii")
    assert (out.header["qform_code"], out.header["sform_code"]) == codes
    np.testing.assert_array_equal(out.affine, source.affine)
    np.testing.assert_array_equal(out.get_qform(), source.get_qform())
    np.testing.assert_array_equal(out.dataobj, make_unique_values())
    assert b"Jane" not in (tmp_path / "out.nii").read_bytes()


def test_a_gzipped_file_is_decompressed_once(tmp_path, monkeypatch):
    path = save_nifti(
        tmp_path / "a.nii.gz", make_unique_values((16, 16, 200), np.float32)
    )
    sizes = []

    class Counted(igzip.IGzipFile):
        def read(self, size=-1):
            sizes.append(len(data := super().read(size)))
            return data

        def readinto(self, buffer):
            data = self.read(len(buffer))
            memoryview(buffer)[: len(data)] = data
            return len(data)

    monkeypatch.setattr(igzip, "open", lambda file: Counted(fileobj=file))
    result = mr.cluster(mr.load(path), mr.KMeans(n_clusters=2), mask="none")
    assert all(np.asarray(result.labels[z]).all() for z in range(0, 200, 20))
    assert 0 <= sum(sizes) - len(gzip.decompress(path.read_bytes())) < 1000


def test_large_file_is_mapped_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "BUFFER_BYTES", 500)
    array = mr.load(save_nifti(tmp_path / "a.nii", make_unique_values()))["a"]
    np.testing.assert_array_equal(array[1:, 2:, 5], make_unique_values().T[1:, 2:, 5])


def test_wrong_gzip_checksum_is_refused(tmp_path):
    path = save_nifti(tmp_path / "a.nii.gz", make_unique_values())
    data = bytearray(path.read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="CRC"):
        mr.load(path)


def test_complex_values_and_singular_affines_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.nii' holds complex64"):
        mr.load(save_nifti(tmp_path / "a.nii", make_unique_values(dtype=np.complex64)))
    image = nib.Nifti1Image(make_unique_values(), None)
    image.header.set_sform(np.diag([1, 0, 1, 1]), 1)
    nib.save(image, tmp_path / "b.nii.gz")
    with pytest.raises(InputError, match="no usable voxel size"):
        mr.load(tmp_path / "b.nii.gz")


def test_analyze_matches_nibabel_from_either_file(tmp_path):
    nib.save(
        nib.AnalyzeImage(make_unique_values(), np.diag([-1, 2, 3, 1])),
        tmp_path / "a.hdr",
    )
    for name in ("a.hdr", "a.img"):
        assert_voxels_match(
            mr.load(tmp_path / name),
            make_unique_values(),
            nib.load(tmp_path / name).affine,
        )


def test_parrec_is_sorted_and_scaled_slice_by_slice(tmp_path):
    values, slopes = (
        make_unique_values((6, 5, 4, 2)),
        1 + make_unique_values((4, 2)) / 4,
    )
    save_parrec(tmp_path / "a.PAR", values, slopes)
    volume, affine = mr.load(tmp_path / "a.REC"), nib.load(tmp_path / "a.PAR").affine
    for t in range(2):
        assert_voxels_match(volume, (values * slopes)[..., t], affine, t)


def test_afni_is_scaled_and_may_be_old_and_compressed(tmp_path):
    head, brik = tmp_path / "a+orig.HEAD", tmp_path / "a+orig.BRIK"
    save_afni(head, make_unique_values(), np.eye(4), factor=0.25)
    brik.with_suffix(".BRIK.gz").write_bytes(gzip.compress(brik.read_bytes()))
    brik.unlink()
    # Stored anterior to posterior, superior to inferior, and left to right.
    old = {"ORIENT_SPECIFIC": "3 5 1", "ORIGIN": "-10 20 30", "DELTA": "1 -2 -3"}
    text = head.read_text().replace("IJK_TO_DICOM_REAL", "X").replace("DELTA", "Y")
    for name, values in old.items():
        kind = "integer" if name == "ORIENT_SPECIFIC" else "float"
        text += f"\ntype = {kind}-attribute\nname = {name}\ncount = 3\n{values}\n"
    head.write_text(text)
    affine = [[0, 0, 3, -30], [-1, 0, 0, 10], [0, -2, 0, 20], [0, 0, 0, 1]]
    assert_voxels_match(mr.load(head), make_unique_values() / 4, np.array(affine))


def test_assumed_orientation_adds_note(tmp_path):
    nib.save(nib.Nifti1Image(make_unique_values(), None), tmp_path / "a.nii")
    volume = mr.load(tmp_path / "a.nii")
    np.testing.assert_array_equal(volume["a"], make_unique_values()[::-1].T)
    assert "taken to run left, anterior and superior" in volume.notes[0]


def test_minc_with_trailing_time_axis_is_refused(tmp_path):
    save_minc2(tmp_path / "a.mnc", make_unique_values((2, 12, 10, 8)), make_affine())
    with h5py.File(tmp_path / "a.mnc", "r+") as file:
        time = file.create_dataset("minc-2.0/dimensions/time", data=0)
        time.attrs["spacing"] = np.bytes_("regular__")
        order = np.bytes_("zspace,yspace,xspace,time")
        file["minc-2.0/image/0/image"].attrs["dimorder"] = order
    with pytest.raises(InputError, match="last three must be spatial"):
        mr.load(tmp_path / "a.mnc")


@pytest.mark.parametrize("name", ["scan.hdr", "scan.nii"])
def test_without_geometry_files_of_one_shape_are_paired_by_index(tmp_path, name):
    kind = nib.AnalyzeImage if name.endswith("hdr") else nib.Nifti1Image
    nib.save(kind(make_unique_values(), None), tmp_path / name)
    sitk.WriteImage(
        sitk.GetImageFromArray(make_unique_values().T), tmp_path / "copy.nii"
    )
    inside = sitk.GetImageFromArray((make_unique_values().T >= 700).astype("u1"))
    sitk.WriteImage(inside, tmp_path / "mask.nii")
    volume = mr.load(tmp_path / name, tmp_path / "copy.nii")
    np.testing.assert_array_equal(volume["copy"], volume["scan"])
    assert "'copy' was paired voxel by voxel" in volume.notes[-1]
    result = mr.cluster(volume, mr.KMeans(n_clusters=2), mask=tmp_path / "mask.nii")
    np.testing.assert_array_equal(result.labels > 0, np.asarray(volume["scan"]) >= 700)
    assert any("'mask' was paired voxel by voxel" in note for note in result.notes)
    result.save(tmp_path / "out")
    reloaded = mr.load_result(tmp_path / "out").volume
    np.testing.assert_array_equal(reloaded["copy"], volume["scan"])


def test_freesurfer_marks_label_maps_in_their_version(tmp_path):
    nib.save(nib.MGHImage(make_unique_values(), make_affine()), tmp_path / "a.mgh")
    data = (257).to_bytes(4) + (tmp_path / "a.mgh").read_bytes()[4:]
    (tmp_path / "aseg.mgz").write_bytes(gzip.compress(data))
    assert_voxels_match(
        mr.load(tmp_path / "aseg.mgz"), make_unique_values(), make_affine()
    )


def test_mgz_supports_uint16(tmp_path):
    values = make_unique_values(dtype=np.uint16) * 60
    nib.save(nib.MGHImage(values, make_affine()), tmp_path / "a.mgz")
    assert_voxels_match(mr.load(tmp_path / "a.mgz"), values, make_affine())
