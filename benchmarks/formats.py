"""The part of everything.py that reads and writes files."""

from functools import partial

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import tifffile
import zarr
from figures import record_timing
from isal import igzip

import napari_mrclust as mr
from napari_mrclust.engine.tiles import compute_array
from napari_mrclust.io.images import write_image


def time_file_formats(data, volumes, files, scratch):
    for title in ("BrainWeb", "BraTS int16", "float32", "ten times"):
        volume = volumes[title]
        array = volume[volume.names[0]]
        image, itk_image = (
            nib.Nifti1Image(array.T, volume.grid.affine),
            sitk.GetImageFromArray(array),
        )
        for suffix in (".nii.gz", ".nii", ".nrrd", ".ome.zarr"):
            path = scratch / f"ours{suffix}"
            peers = {
                ".nii.gz": partial(nib.save, image, scratch / "peer.nii.gz"),
                ".nrrd": partial(
                    sitk.WriteImage, itk_image, scratch / "peer.nrrd", True
                ),
                ".ome.zarr": partial(
                    zarr.create_array, scratch / "peer.zarr", data=array, overwrite=True
                ),
            }
            raw_io = partial(array.tofile, scratch / "plain")
            call = partial(write_image, path, array, volume.grid)
            record_timing(
                f"write {suffix}", title, call, floor=raw_io, peer=peers.get(suffix)
            )
        for suffix in (".mgz", ".mgh", ".img"):
            nib.save(image, scratch / f"ours{suffix}")
        sitk.WriteImage(itk_image, scratch / "ours.mha", True)
        sitk.WriteImage(itk_image, scratch / "ours.tif")
        for suffix in (
            ".nii.gz",
            ".nii",
            ".img",
            ".mgz",
            ".nrrd",
            ".mha",
            ".tif",
            ".ome.zarr",
        ):
            path = scratch / f"ours{suffix}"
            peers = {
                **dict.fromkeys((".nii.gz", ".mgz"), partial(nibabel_read, path)),
                **dict.fromkeys((".nrrd", ".mha"), partial(sitk.ReadImage, path)),
                ".tif": partial(tifffile.imread, path),
                ".ome.zarr": lambda p=path: zarr.open_array(p / "0")[...],
            }
            raw_io = partial(np.fromfile, scratch / "plain", array.dtype)
            call = partial(read_whole, path)
            record_timing(
                f"read {suffix}", title, call, floor=raw_io, peer=peers.get(suffix)
            )
        path, channel_paths = scratch / "ours.nii.gz", files[title]
        inflate = partial(igzip.decompress, path.read_bytes())
        record_timing(
            "read .nii.gz, against inflating it",
            title,
            partial(read_whole, path),
            floor=inflate,
        )
        record_timing(
            "read every channel's .nii.gz",
            title,
            partial(read_whole, channel_paths),
            peer=lambda e=channel_paths: list(map(nibabel_read, e)),
        )
    series = next((data / "prostate").glob("*t2*"))
    names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames
    record_timing(
        "read DICOM",
        "prostate",
        partial(read_whole, series),
        peer=lambda: sitk.ReadImage(names(str(series))),
    )
    return "One channel's file, against its usual library, and a plain read or write"


def nibabel_read(path):
    return np.asarray(nib.load(path).dataobj)


def read_whole(path):
    return [compute_array(channel) for channel in mr.load(path).channels.values()]
