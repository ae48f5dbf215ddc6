"""Write an (x, y, z) array and its affine in each format, without the package."""

import gzip
import json
from functools import partial
from itertools import permutations, product

import h5py
import nibabel as nib
import numpy as np
import SimpleITK as sitk
import tifffile
import zarr
from helpers import save_nifti
from nibabel import parrec
from nibabel.externals.netcdf import netcdf_file
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import (
    ExplicitVRLittleEndian,
    MRImageStorage,
    RLELossless,
    generate_uid,
)
from scipy.io import savemat
from scipy.spatial.transform import Rotation

LPS = np.diag([-1.0, -1, 1, 1])


def make_affine(degrees=(15, -8, 5), spacing=(1, 1.5, 3), origin=(-20, 10, 5)):
    """Return an oblique affine, rotated by the Euler angles `degrees`."""
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation * spacing, origin)


def make_unique_values(shape=(12, 10, 8), dtype=np.int16, seed=0):
    """Return distinct values in a random order, so that they do not compress."""
    values = np.random.default_rng(seed).permutation(np.prod(shape))
    return values.reshape(shape).astype(dtype)


def assert_voxels_match(volume, xyz, affine, channel=0, atol=0):
    """Assert that `volume` has every voxel of `xyz` at the same scanner position."""
    index = np.indices(xyz.shape).reshape(3, -1).T
    mapped_index = nib.affines.apply_affine(
        np.linalg.inv(volume.grid.affine) @ affine, index
    )
    np.testing.assert_allclose(mapped_index, mapped_index.round(), atol=2e-3)
    values = np.asarray(volume[volume.names[channel]]).T
    assert values.size == xyz.size
    assert mapped_index.min() > -0.5
    np.testing.assert_allclose(
        values[tuple(mapped_index.round().astype(int).T)], xyz.ravel(), 1e-6, atol
    )


def to_itk(xyz, affine):
    image = sitk.GetImageFromArray(np.ascontiguousarray(xyz.T), isVector=False)
    lps, spacing = LPS @ affine, nib.affines.voxel_sizes(affine)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    return image


def read_with_itk(path):
    """Return the (x, y, z[, n]) values and the RAS affine that SimpleITK reads."""
    image = sitk.ReadImage(path)
    values, n = sitk.GetArrayFromImage(image).T, image.GetDimension()
    if image.GetNumberOfComponentsPerPixel() > 1:
        values = np.moveaxis(values, 0, -1)
    steps = np.reshape(image.GetDirection(), (n, n)) * image.GetSpacing()
    return values, LPS @ nib.affines.from_matvec(steps[:3, :3], image.GetOrigin()[:3])


def save_nibabel(kind, path, xyz, affine):
    nib.save(kind(xyz, affine), path)


def save_analyze(path, xyz, affine):
    nib.save(nib.AnalyzeImage(xyz, affine), path)
    from_one = nib.affines.from_matvec(np.eye(3), [-1, -1, -1])
    savemat(path.with_suffix(".mat"), {"mat": affine @ from_one})


def save_itk(path, xyz, affine, compress=False):
    sitk.WriteImage(to_itk(xyz, affine), path, compress)


def save_afni(path, xyz, affine, factor=0.0):
    fields = {
        "DATASET_RANK": [3, 1],
        "DATASET_DIMENSIONS": xyz.shape,
        "BRICK_TYPES": [1],
        "BRICK_FLOAT_FACS": [factor],
        "DELTA": nib.affines.voxel_sizes(affine),
        "IJK_TO_DICOM_REAL": (LPS @ affine)[:3].ravel(),
    }
    text = (
        "\ntype = string-attribute\nname = BYTEORDER_STRING\ncount = 10\n'LSB_FIRST~\n"
    )
    for name, values in fields.items():
        kind = "float" if isinstance(values[0], float) else "integer"
        text += f"\ntype = {kind}-attribute\nname = {name}\ncount = {len(values)}\n"
        text += " ".join(map(str, values)) + "\n"
    path.write_text(text)
    path.with_suffix(".BRIK").write_bytes(xyz.astype("<i2").tobytes("F"))


def _make_minc_axes(affine):
    steps = nib.affines.voxel_sizes(affine)
    cosines = affine[:3, :3] / steps
    starts = np.linalg.solve(cosines, affine[:3, 3])
    return {
        f"{axis}space": {
            "spacing": np.bytes_("regular__"),
            "step": steps[i],
            "start": starts[i],
            "direction_cosines": cosines[:, i],
        }
        for i, axis in enumerate("xyz")
    }


def save_minc1(path, xyz, affine):
    with netcdf_file(str(path), "w") as file:
        for (name, attributes), n in zip(
            _make_minc_axes(affine).items(), xyz.shape, strict=True
        ):
            file.createDimension(name, n)
            axis = file.createVariable(name, "d", (name,))
            for key, value in attributes.items():
                setattr(axis, key, "regular__" if key == "spacing" else value)
        for name in ("image-min", "image-max"):
            file.createVariable(name, "d", ("zspace",))[:] = 0
        file.createVariable("image", "f", ("zspace", "yspace", "xspace"))[:] = xyz.T
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes()))


def save_minc2(path, xyz, affine, **storage):
    with h5py.File(path, "w") as file:
        for name, attributes in _make_minc_axes(affine).items():
            file.create_dataset(f"minc-2.0/dimensions/{name}", data=0).attrs.update(
                attributes
            )
        group = file.create_group("minc-2.0/image/0")
        group["image-min"], group["image-max"] = 0.0, 1.0
        image = group.create_dataset("image", data=xyz.T.astype("f4"), **storage)
        image.attrs["dimorder"] = np.bytes_("zspace,yspace,xspace")


def save_parrec(path, xyzt, slopes):
    """Write version 4 files with shuffled slices; `slopes` is indexed (z, t)."""
    nx, ny, nz, nt = xyzt.shape
    general = {
        "Patient name": "Jane Doe",
        "Max. number of cardiac phases": 1,
        "Max. number of echoes": 1,
        "Max. number of slices/locations": nz,
        "Max. number of dynamics": nt,
        "Diffusion         <0=no 1=yes> ?": 0,
        "Dynamic scan      <0=no 1=yes> ?": 1,
        "Repetition time [ms]": 2000,
        "Angulation midslice(ap,fh,rl)[degr]": "-13 4 2",
        "Off Centre midslice(ap,fh,rl) [mm]": "2 3 -16",
    }
    lines = ["# CLINICAL TRYOUT Research image export tool V4"]
    lines += [f".    {key} : {value}" for key, value in general.items()]
    order = np.random.default_rng(0).permutation(list(np.ndindex(nz, nt)))
    for index, (z, t) in enumerate(order):
        row = np.zeros((), parrec.image_def_dtds["V4"])
        values = {
            "slice number": z + 1,
            "dynamic scan number": t + 1,
            "index in REC file": index,
            "image pixel size": 16,
            "recon resolution": (nx, ny),
            "rescale slope": slopes[z, t],
            "scale slope": 1,
            "slice thickness": 3,
            "slice orientation": 1,
            "pixel spacing": (1, 2),
        }
        for key, value in values.items():
            row[key] = value
        cells = [v for name in row.dtype.names for v in np.ravel(row[name])]
        lines.append(
            " ".join(
                v.decode() or "0" if isinstance(v, bytes) else str(v) for v in cells
            )
        )
    path.write_text("\n".join(lines) + "\n")
    planes = [xyzt[:, :, z, t].astype("<u2").tobytes("F") for z, t in order]
    path.with_suffix(".REC").write_bytes(b"".join(planes))


def make_dicom_slice(xy, affine, k, number=1, **tags):
    """Return slice `k` of an MR series."""
    lps, spacing = LPS @ affine, nib.affines.voxel_sizes(affine)
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    defaults = {
        "SOPClassUID": MRImageStorage,
        "SOPInstanceUID": generate_uid(),
        "SeriesInstanceUID": f"1.2.3.{number}",
        "SeriesNumber": number,
        "SeriesDescription": "scan",
        "Modality": "MR",
        "PatientName": "Doe^Jane",
        "PatientID": "PID90210",
        "ImagePositionPatient": (lps @ [0, 0, k, 1])[:3].round(6).tolist(),
        "ImageOrientationPatient": (lps[:3, :2] / spacing[:2])
        .T.ravel()
        .round(8)
        .tolist(),
        "PixelSpacing": spacing[1::-1].round(6).tolist(),
        "SliceThickness": round(spacing[2], 6),
    }
    pixels = np.ascontiguousarray(xy.T)
    data.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    data.update(defaults | tags)
    return data


def save_dicom(directory, xyz, affine, prefix="", compress=False, **tags):
    """Write a series with shuffled file names; return its files in slice order."""
    directory.mkdir(parents=True, exist_ok=True)
    files = []
    for k, n in enumerate(np.random.default_rng(1).permutation(xyz.shape[2])):
        data = make_dicom_slice(xyz[:, :, k], affine, k, **tags)
        if compress:
            data.compress(RLELossless)
        files.append(directory / f"{prefix}IM{n}")
        data.save_as(files[-1], enforce_file_format=True)
    return files


def save_zarr(
    path, levels, axes="zyx", scale=None, shift=None, version="0.5", **array_options
):
    """Write OME-Zarr from `levels`; `array_options` go to ``create_array``."""
    kinds = {"c": "channel", "t": "time"}
    scale, datasets = np.array(scale or [1.0] * len(axes)), []
    group = zarr.create_group(
        path, zarr_format=3 if version == "0.5" else 2, overwrite=True
    )
    for i, level in enumerate(levels):
        group.create_array(f"s{i}", data=np.ascontiguousarray(level), **array_options)
        transforms = [{"type": "scale", "scale": (scale * 2**i).tolist()}]
        transforms += [{"type": "translation", "translation": shift}] * bool(shift)
        datasets.append({"path": f"s{i}", "coordinateTransformations": transforms})
    described = [{"name": a, "type": kinds.get(a, "space")} for a in axes]
    ome = {"multiscales": [{"axes": described, "datasets": datasets}]}
    if version == "0.5":
        group.attrs["ome"] = {"version": version, **ome}
    else:
        ome["multiscales"][0]["version"] = version
        group.attrs.update(ome)
    return path


def edit_json(path, change):
    """Apply `change` to the contents of a JSON file."""
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


AFFINE_WRITERS = {
    "one.nii": save_nifti,
    "one.nii.gz": save_nifti,
    "two.nii": partial(save_nibabel, nib.Nifti2Image),
    "two.nii.gz": partial(save_nibabel, nib.Nifti2Image),
    "pair.hdr": partial(save_nibabel, nib.Nifti1Pair),
    "pair2.hdr.gz": partial(save_nibabel, nib.Nifti2Pair),
    "analyze.hdr": save_analyze,
    "a.mgh": partial(save_nibabel, nib.MGHImage),
    "a.mgz": partial(save_nibabel, nib.MGHImage),
    "one.mnc": save_minc1,
    "one.mnc.gz": save_minc1,
    "two.mnc": save_minc2,
    "packed.mnc": partial(save_minc2, compression="gzip", chunks=True),
    "a+orig.HEAD": save_afni,
    "a.nrrd": save_itk,
    "packed.nrrd": partial(save_itk, compress=True),
    "a.nhdr": save_itk,
    "a.mha": save_itk,
    "packed.mha": partial(save_itk, compress=True),
    "a.mhd": save_itk,
    "packed.mhd": partial(save_itk, compress=True),
    "dicom": save_dicom,
    "packed dicom": partial(save_dicom, compress=True),
}
"""Writers of the formats that can store any affine, by file name."""
OTHER_WRITERS = {
    "a.PAR": lambda path, xyz, _: save_parrec(path, xyz[..., None], np.ones((8, 1))),
    "a.zarr": lambda path, xyz, _: save_zarr(path, [xyz.T]),
    "a.tif": lambda path, xyz, _: tifffile.imwrite(path, xyz.T),
    "packed.tif": lambda path, xyz, _: tifffile.imwrite(
        path, xyz.T, compression="zlib"
    ),
    **dict.fromkeys(
        ("a.png", "a.jpg", "a.pgm", "a.bmp"),
        lambda path, xyz, _: Image.fromarray(xyz.reshape(24, -1).astype("u1")).save(
            path
        ),
    ),
}
ALL_WRITERS = AFFINE_WRITERS | OTHER_WRITERS
ALL_ORIENTATIONS = [
    np.column_stack([order, signs])
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3))
]


def reorient_array(xyz, affine, orientation):
    """Return the array and affine of the same anatomy in another storage order."""
    moved = affine @ nib.orientations.inv_ornt_aff(orientation, xyz.shape)
    return nib.apply_orientation(xyz, orientation), moved


def write_test_image(directory, name, xyz=None):
    ALL_WRITERS[name](
        directory / name, make_unique_values() if xyz is None else xyz, make_affine()
    )
    return directory / name
