"""DICOM variants from scanners and archives."""

import gzip
import shutil
import tempfile
from functools import partial
from pathlib import Path

import highdicom as hd
import imagecodecs
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from image_files import (
    LPS,
    assert_voxels_match,
    make_affine,
    make_dicom_slice,
    make_unique_values,
    save_dicom,
    to_itk,
)
from pydicom import dcmread, dcmwrite, uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.io.formats.dicom import conversion
from napari_mrclust.io.images import can_read, read_images

AFFINE = make_affine()


def make_sequence(**tags):
    data = Dataset()
    data.update(tags)
    return [data]


def test_generated_series_matches_itk(tmp_path):
    files = save_dicom(tmp_path, make_unique_values(), AFFINE)
    sitk.WriteImage(sitk.ReadImage([str(f) for f in files]), tmp_path / "itk.nii")
    assert_voxels_match(mr.load(tmp_path / "itk.nii"), make_unique_values(), AFFINE)


@pytest.mark.parametrize(
    ("tag", "values", "names"),
    [
        ("EchoTime", (9.5, 80), ("scan TE 9.5", "scan TE 80")),
        ("EchoNumbers", (1, 2), ("scan echo 1", "scan echo 2")),
        ("DiffusionBValue", (0, 800), ("scan b 0", "scan b 800")),
        ("AcquisitionNumber", (1, 2), ("scan 1", "scan 2")),
        ("number", (3, 12), ("scan (series 3)", "scan (series 12)")),
        (
            "ImageType",
            (["ORIGINAL", "PRIMARY", "M"], ["ORIGINAL", "PRIMARY", "P"]),
            ("scan magnitude", "scan phase"),
        ),
    ],
)
def test_echoes_and_series_in_one_directory_are_channels(tmp_path, tag, values, names):
    for seed, prefix in enumerate("ba"):
        save_dicom(
            tmp_path,
            make_unique_values(seed=seed),
            AFFINE,
            prefix,
            **{tag: values[seed]},
        )
    volume = mr.load(tmp_path)
    assert (volume.names, volume.notes) == (names, ())
    for seed in range(2):
        assert_voxels_match(volume, make_unique_values(seed=seed), AFFINE, seed)


def test_nested_study_skips_localisers_and_reports(tmp_path):
    deep = tmp_path / "DICOM" / "ST0"
    save_dicom(
        deep / "b", make_unique_values(), AFFINE, number=2, SeriesDescription="t2"
    )
    save_dicom(
        deep / "a", make_unique_values()[::2], AFFINE @ np.diag([2, 1, 1, 1]), number=3
    )
    for i, degrees in enumerate([(0, 0, 0), (90, 0, 0), (0, 90, 0)]):
        plan = {"number": 1, "SeriesDescription": "plan"}
        save_dicom(
            deep / "c",
            make_unique_values()[..., :2],
            make_affine(degrees),
            str(i),
            **plan,
        )
    save_dicom(
        deep / "d",
        make_unique_values(),
        AFFINE,
        number=4,
        SeriesDescription="AAHead_Scout",
    )
    save_dicom(
        deep / "b",
        make_unique_values()[..., :1],
        make_affine((90, 0, 0)),
        "x",
        number=2,
        SeriesDescription="t2",
    )
    report = make_dicom_slice(
        make_unique_values()[..., 0], AFFINE, 0, SOPClassUID=uid.BasicTextSRStorage
    )
    del report.PixelData, report.Rows
    report.save_as(deep / "report", enforce_file_format=True)
    (tmp_path / "README.txt").write_text("Not an image.")
    assert can_read(tmp_path)
    volume = mr.load(tmp_path)
    assert volume.names == ("t2", "scan")
    assert_voxels_match(volume, make_unique_values(), AFFINE)
    notes = " ".join(volume.notes)
    for words in (
        "'plan' has slices in several",
        "Scout' is a localiser",
        "another plane",
    ):
        assert words in notes


def test_single_file_is_one_positioned_slice(tmp_path):
    files = save_dicom(tmp_path, make_unique_values(), AFFINE)
    volume = mr.load(files[0])
    assert_voxels_match(volume, make_unique_values()[..., :1], AFFINE)
    assert volume.spacing == pytest.approx((3, 1.5, 1))
    assert "open its folder" in volume.notes[0]


def test_a_missing_slice_is_refused_by_name(tmp_path):
    files = save_dicom(tmp_path, make_unique_values(), AFFINE)
    files[3].unlink()
    between = f"'scan' .* missing between '{files[2].name}' and '{files[4].name}'"
    with pytest.raises(InputError, match=between):
        mr.load(tmp_path)


def test_copies_are_dropped_and_conflicting_slices_are_refused(tmp_path):
    files = save_dicom(tmp_path, make_unique_values(), AFFINE)
    shutil.copy(files[3], tmp_path / "copy.dcm")
    volume = mr.load(tmp_path)
    assert_voxels_match(volume, make_unique_values(), AFFINE)
    assert volume.notes == ("Left out 1 repeated DICOM slices.",)
    duplicate = make_dicom_slice(
        make_unique_values()[..., 0], AFFINE, 3, InstanceNumber=9
    )
    duplicate.save_as(tmp_path / "copy.dcm", enforce_file_format=True)
    with pytest.raises(InputError, match=r"2 slices at the position of 'copy\.dcm'"):
        mr.load(tmp_path)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (
            {"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]},
            "is a mosaic whose header lacks its layout",
        ),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "is in colour"),
    ],
)
def test_unreadable_series_is_refused_with_its_cause(tmp_path, tags, cause):
    for k in range(4):
        data = make_dicom_slice(make_unique_values()[..., 0], AFFINE, k, **tags)
        data.save_as(tmp_path / f"{k}.dcm", enforce_file_format=True)
    with pytest.raises(InputError, match=cause):
        mr.load(tmp_path)


def test_two_patients_are_not_mixed(tmp_path):
    for number in (1, 2):
        save_dicom(
            tmp_path / str(number), make_unique_values(), AFFINE, PatientID=f"P{number}"
        )
    with pytest.raises(InputError, match="several patients"):
        mr.load(tmp_path)


@pytest.mark.parametrize(
    ("patient", "description", "name"),
    [
        ("Doe^Jane", "T2 DOE_jane", "T2"),
        ("Doe^Jane", "t1pid90210", "t1"),
        ("Doe^Jane", "Jane Doe", "series 1"),
        ("Doe^Jane", "", "series 1"),
        ("MS012_T1", "Ax T1 FLAIR", "Ax T1 FLAIR"),
        ("MS012_T1", "MS012_T1", "T1"),
        ("MS012_T1", "MS012_T1 Ax T2", "Ax T2"),
        ("MS012T1", "MS012T1", "series 1"),
        ("S01^post", "T1 post", "T1 post"),
        ("S01^post", "S01 T1 post", "T1 post"),
        ("S01^post", "S01^post T1", "T1"),
        ("P7_ADC", "P7 ADC", "ADC"),
        ("Bravo^Juan", "T1 Juan Bravo", "T1"),
    ],
)
def test_names_omit_patient_and_keep_contrast(tmp_path, patient, description, name):
    save_dicom(
        tmp_path,
        make_unique_values(),
        AFFINE,
        SeriesDescription=description,
        PatientName=patient,
    )
    assert mr.load(tmp_path).names == (name,)


@pytest.mark.parametrize(
    "syntax",
    [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.RLELossless, None],
)
def test_each_slice_is_rescaled_without_unused_bits(tmp_path, syntax):
    values, sheared = make_unique_values() - 500, AFFINE.copy()
    sheared[:3, 2] += 0.5 * AFFINE[:3, 1]  # as from a tilted gantry
    for k in range(8):
        data = make_dicom_slice(values[..., k] & 0xFFF | 0x5000, sheared, k)
        data.update({"BitsStored": 12, "HighBit": 11})
        data.update({"RescaleSlope": k + 1, "RescaleIntercept": -0.5})
        path = tmp_path / f"{k}.dcm"
        if syntax is None:  # as old archives keep it, with no preamble
            del data.file_meta
            data.save_as(path, implicit_vr=True)
            continue
        if syntax.is_compressed:
            data.compress(syntax)
        elif not syntax.is_little_endian:
            data.PixelData = np.frombuffer(data.PixelData, "u2").byteswap().tobytes()
        data.file_meta.TransferSyntaxUID = syntax
        dcmwrite(path, data, enforce_file_format=True)
    assert_voxels_match(mr.load(tmp_path), values * np.arange(1, 9) - 0.5, sheared)


@pytest.mark.parametrize("compress", [False, True])
def test_enhanced_mr_is_split_by_its_frames(tmp_path, compress):
    echoes = np.stack([make_unique_values(), make_unique_values(seed=1)], axis=-1)
    order = np.random.default_rng(0).permutation(list(np.ndindex(8, 2)))
    slices = [make_dicom_slice(echoes[:, :, k, e], AFFINE, k) for k, e in order]
    data = make_dicom_slice(
        make_unique_values()[..., 0], AFFINE, 0, SOPClassUID=uid.EnhancedMRImageStorage
    )
    data.NumberOfFrames, data.PixelData = 16, b"".join(s.PixelData for s in slices)
    data.SharedFunctionalGroupsSequence = make_sequence(
        PlaneOrientationSequence=make_sequence(
            ImageOrientationPatient=data.ImageOrientationPatient
        ),
        PixelMeasuresSequence=make_sequence(PixelSpacing=data.PixelSpacing),
    )
    data.PerFrameFunctionalGroupsSequence = [
        make_sequence(
            PlanePositionSequence=make_sequence(
                ImagePositionPatient=s.ImagePositionPatient
            ),
            MREchoSequence=make_sequence(EffectiveEchoTime=10.0 + 70 * e),
            PixelValueTransformationSequence=make_sequence(
                RescaleSlope=2, RescaleIntercept=0
            ),
        )[0]
        for s, (_, e) in zip(slices, order, strict=True)
    ]
    del data.ImageOrientationPatient, data.ImagePositionPatient, data.PixelSpacing
    if compress:
        data.compress(uid.RLELossless)
    data.save_as(tmp_path / "all.dcm", enforce_file_format=True)
    volume = mr.load(tmp_path / "all.dcm")
    assert volume.names == ("scan TE 10", "scan TE 80")
    for e in range(2):
        assert_voxels_match(volume, 2 * echoes[..., e], AFFINE, e)
    result = mr.cluster(volume, mr.KMeans(n_clusters=2), mask="none")
    seg = hd.seg.segread(result.export(tmp_path / "seg.dcm"))
    read = seg.get_volume(combine_segments=True)
    labels = mr.Volume({"labels": np.asarray(result.labels)}, volume.grid)
    assert_voxels_match(labels, read.array, LPS @ read.affine)


def test_slices_without_a_position_are_stacked_by_number(tmp_path):
    for k, file in enumerate(save_dicom(tmp_path, make_unique_values(), AFFINE)):
        data = dcmread(file)
        data.InstanceNumber = k
        del data.ImagePositionPatient
        data.save_as(file)
    (volume,) = read_images(tmp_path)
    assert not volume.grid.in_scanner_space
    np.testing.assert_array_equal(volume["scan"], make_unique_values().T)


def save_compressed_series(directory, frames, syntax, numbered=False, **tags):
    """Write a series whose pixel data are the encoded `frames`."""
    for k, frame in enumerate(frames):
        data = make_dicom_slice(make_unique_values()[..., k], AFFINE, k, **tags)
        data.InstanceNumber = k + 1 if numbered else None
        data.PixelData = encapsulate([frame], fragments_per_frame=2)
        data.file_meta.TransferSyntaxUID = syntax
        data.save_as(
            directory / f"{k}.dcm", implicit_vr=False, enforce_file_format=True
        )


encode_lossless_jpeg = partial(
    imagecodecs.jpeg8_encode, lossless=True, bitspersample=12
)


def encode_htj2k(values):
    return imagecodecs.htj2k_encode(values, reversible=True)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda v: encode_lossless_jpeg(v.view("u2") & 0xFFF)),
        (uid.JPEGLSLossless, lambda v: imagecodecs.jpegls_encode(v.view("u2"))),
        (uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="j2k")),
        (uid.HTJ2KLossless, encode_htj2k),
        (uid.HTJ2KLosslessRPCL, encode_htj2k),
    ],
)
@pytest.mark.parametrize("numbered", [False, True])
def test_signed_pixels_survive_lossless_codecs(tmp_path, syntax, encode, numbered):
    values = make_unique_values() - 500
    frames = [bytes(encode(plane.copy())) for plane in values.T]
    save_compressed_series(
        tmp_path, frames, syntax, numbered, BitsStored=12, HighBit=11
    )
    assert_voxels_match(mr.load(tmp_path), values, AFFINE)


def test_lossless_jpeg_from_itk_is_read_unless_truncated(tmp_path):
    values, path = make_unique_values((64, 48, 1), np.uint16), tmp_path / "a.dcm"
    sitk.WriteImage(to_itk(values, AFFINE), path, True, compressor="JPEG")
    assert dcmread(path).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    assert_voxels_match(mr.load(path), values, AFFINE)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"a\.dcm.*cut short"):
        mr.load(path)


def test_lossy_jpeg_of_12_bits_is_decoded(tmp_path):
    planes = make_unique_values(dtype=np.uint16).T.copy()
    frames = [imagecodecs.jpeg8_encode(p, level=100, bitspersample=12) for p in planes]
    tags = {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": 0}
    save_compressed_series(tmp_path, frames, uid.JPEGExtended12Bit, **tags)
    expected = np.stack([imagecodecs.jpeg8_decode(frame) for frame in frames]).T
    assert expected.max() > 255
    # The inverse DCTs of two decoders may differ by 1 (ITU-T T.83).
    assert_voxels_match(mr.load(tmp_path), expected, AFFINE, atol=1)


def test_unknown_codec_skips_only_its_series(tmp_path):
    save_compressed_series(tmp_path, [b"moving"] * 8, uid.MPEG4HP41, number=2)
    save_dicom(tmp_path, make_unique_values(), AFFINE)
    volume = mr.load(tmp_path)
    assert_voxels_match(volume, make_unique_values(), AFFINE)
    assert "transfer syntax MPEG-4" in volume.notes[0]


@pytest.mark.filterwarnings("ignore:Expected implicit VR")
def test_a_misstated_transfer_syntax_does_not_shift_the_pixels(tmp_path):
    for file in save_dicom(tmp_path, make_unique_values(), AFFINE):
        true, false = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian + "\0\0"
        file.write_bytes(file.read_bytes().replace(true.encode(), false.encode()))
    assert_voxels_match(mr.load(tmp_path), make_unique_values(), AFFINE)


def test_float_pixels_are_read(tmp_path):
    values = make_unique_values(dtype=np.float32) / 7
    for k, file in enumerate(save_dicom(tmp_path, make_unique_values(), AFFINE)):
        data = dcmread(file)
        del data.PixelData, data.BitsStored, data.HighBit, data.PixelRepresentation
        data.BitsAllocated, data.FloatPixelData = 32, values.T[k].tobytes()
        data.save_as(file)
    assert_voxels_match(mr.load(tmp_path), values, AFFINE)


def test_dynamics_sort_by_time_point_before_instance_number(tmp_path):
    for t in range(2):
        for k, file in enumerate(
            save_dicom(tmp_path, make_unique_values(seed=t), AFFINE, str(t))
        ):
            data = dcmread(file)
            data.TemporalPositionIdentifier = t + 1
            data.InstanceNumber = 2 * k + (k + t) % 2
            data.save_as(file)
    for t in range(2):
        assert_voxels_match(mr.load(tmp_path), make_unique_values(seed=t), AFFINE, t)


@pytest.mark.parametrize("prefix", ["0", "z"])
def test_a_colour_picture_within_a_series_is_left_out(tmp_path, prefix):
    save_dicom(tmp_path, make_unique_values(), AFFINE)
    data = make_dicom_slice(make_unique_values()[..., 0], AFFINE, 8)
    data.set_pixel_data(np.ones((10, 12, 3), np.uint8), "RGB", 8)
    data.save_as(tmp_path / prefix, enforce_file_format=True)
    volume = mr.load(tmp_path)
    assert_voxels_match(volume, make_unique_values(), AFFINE)
    assert "Left out slices of 'scan'" in volume.notes[0]


def test_series_from_separate_visits_are_noted(tmp_path):
    for n in (1, 2):
        save_dicom(
            tmp_path,
            make_unique_values(),
            AFFINE,
            str(n),
            number=n,
            FrameOfReferenceUID=f"1.{n}",
        )
    assert "different frames of reference" in mr.load(tmp_path).notes[0]


def save_series(directory, volumes, affine, numbers, **tags):
    """Write repeats of a volume with the instance ``numbers[repeat, slice]``."""
    directory.mkdir(exist_ok=True)
    for (t, k), number in np.ndenumerate(numbers):
        data = make_dicom_slice(volumes[t][..., k], affine, k, **tags)
        data.InstanceNumber = int(number)
        data.save_as(directory / f"{t}-{k}.dcm", enforce_file_format=True)


CONSECUTIVE_NUMBERS = np.arange(1, 25).reshape(3, 8)
NUMBERINGS = {
    "upwards": CONSECUTIVE_NUMBERS,
    "downwards": CONSECUTIVE_NUMBERS[:, ::-1],
    "interleaved": CONSECUTIVE_NUMBERS[:, [0, 4, 1, 5, 2, 6, 3, 7]],
    "by position": CONSECUTIVE_NUMBERS.reshape(8, 3).T,
}


@pytest.mark.parametrize("manufacturer", ["SIEMENS", "GE MEDICAL SYSTEMS", "Philips"])
@pytest.mark.parametrize("numbering", NUMBERINGS)
@pytest.mark.parametrize("degrees", [(15, -8, 5), (90, 0, 90), (0, 180, 0)])
def test_any_numbering_of_repeats(
    tmp_path, monkeypatch, manufacturer, numbering, degrees
):
    volumes = [make_unique_values(dtype=np.uint16, seed=t) * 60 for t in range(3)]
    tags = {
        "Manufacturer": manufacturer,
        "MRAcquisitionType": "3D",
        "RescaleSlope": 1.07326,
    }
    save_series(tmp_path, volumes, make_affine(degrees), NUMBERINGS[numbering], **tags)
    if numbering.endswith("wards"):
        monkeypatch.delattr(
            conversion, "_decode_ordered_copy"
        )  # dcm2niix sorts the files itself
    volume = mr.load(tmp_path)
    assert volume.names == ("scan 1", "scan 2", "scan 3")
    for t, stored in enumerate(volumes):
        assert_voxels_match(volume, stored * 1.07326, make_affine(degrees), t)
    # To the last bit, by which saved results know their sources.
    exact = np.unique((volumes[0] * 1.07326).astype("f4"))
    np.testing.assert_array_equal(np.unique(volume["scan 1"]), exact)


@pytest.mark.parametrize("numbering", ["upwards", "downwards"])
@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_a_tilted_gantry_shears_the_grid(tmp_path, numbering, modality):
    sheared = make_affine((20, 0, 0))
    sheared[:3, 2] = (0, 0, 3)
    tags = {"Modality": modality, "GantryDetectorTilt": 20}
    save_series(
        tmp_path, [make_unique_values()], sheared, NUMBERINGS[numbering][:1], **tags
    )
    assert_voxels_match(mr.load(tmp_path), make_unique_values(), sheared)


@pytest.mark.parametrize("heights", [(0, 1, 2.5, 4, 5), (0, 1, 2, 4, 6)])
@pytest.mark.parametrize("step", [1, -1])
def test_unequal_gaps_are_interpolated(tmp_path, heights, step):
    for number, k in enumerate(heights[::step], 1):
        plane = make_unique_values()[..., 0] + np.int16(100 * k)
        data = make_dicom_slice(plane, AFFINE, k, InstanceNumber=number)
        data.save_as(tmp_path / f"{k}.dcm", enforce_file_format=True)
    volume = mr.load(tmp_path)
    assert_voxels_match(
        volume, make_unique_values()[..., :1] + 100 * np.arange(heights[-1] + 1), AFFINE
    )
    assert "interpolated to steps of 3 mm" in volume.notes[0]


def test_philips_gradients_sort_by_private_tags(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for k in range(8):
        for n, t in enumerate(rng.permutation(3)):
            data = make_dicom_slice(
                make_unique_values(seed=t)[..., k], AFFINE, k, Manufacturer="Philips"
            )
            data.InstanceNumber, data.AcquisitionNumber = 3 * k + n + 1, rng.integers(9)
            block = data.private_block(0x2005, "Philips MR Imaging DD 005", create=True)
            data.add_new(0x20050014, "LO", block.private_creator)
            data.add_new(0x20051413, "IS", int(t) + 1)
            data.save_as(tmp_path / f"{k}{n}.dcm", enforce_file_format=True)
    monkeypatch.delattr(conversion, "_decode_ordered_copy")
    volume = mr.load(tmp_path)
    for t in range(3):
        assert_voxels_match(volume, make_unique_values(seed=t), AFFINE, t)


@pytest.mark.parametrize("step", [1, -1])
def test_enhanced_files_of_one_volume_each(tmp_path, monkeypatch, step):
    for t in range(2):
        slices = [
            make_dicom_slice(make_unique_values(seed=t)[..., k], AFFINE, k)
            for k in range(8)
        ]
        data = make_dicom_slice(
            make_unique_values()[..., 0], AFFINE, 0, InstanceNumber=t + 1
        )
        data.SOPClassUID, data.NumberOfFrames = uid.EnhancedMRImageStorage, 8
        data.PixelData = b"".join(s.PixelData for s in slices[::step])
        data.PerFrameFunctionalGroupsSequence = [
            make_sequence(
                FrameContentSequence=make_sequence(
                    InStackPositionNumber=n, DimensionIndexValues=[1, n, t + 1]
                ),
                PlanePositionSequence=make_sequence(
                    ImagePositionPatient=s.ImagePositionPatient
                ),
                PlaneOrientationSequence=make_sequence(
                    ImageOrientationPatient=s.ImageOrientationPatient
                ),
                PixelMeasuresSequence=make_sequence(PixelSpacing=s.PixelSpacing),
            )[0]
            for n, s in enumerate(slices[::step], 1)
        ]
        del data.ImageOrientationPatient, data.ImagePositionPatient, data.PixelSpacing
        data.save_as(tmp_path / f"{t}.dcm", enforce_file_format=True)
    monkeypatch.delattr(conversion, "_decode_ordered_copy")
    volume = mr.load(tmp_path)
    for t in range(2):
        assert_voxels_match(volume, make_unique_values(seed=t), AFFINE, t)


@pytest.mark.filterwarnings("ignore:The DICOM readers are highly experimental")
def test_a_siemens_mosaic_agrees_with_nibabel(tmp_path):
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    packed = Path(nib.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz"
    with gzip.open(packed) as file:
        data = dcmread(file)
    tiles = np.random.default_rng(0).integers(4096, size=(896, 896), dtype="u2")
    data.PixelData = tiles.tobytes()
    data.save_as(tmp_path / "a.dcm")
    volume, wrapper = mr.load(tmp_path / "a.dcm"), wrapper_from_data(data)
    assert volume.notes == ()
    assert_voxels_match(volume, wrapper.get_data(), LPS @ wrapper.affine)


@pytest.mark.parametrize("name", ["philips_dwi", "uih_mosaic", "siemens_mosaic"])
def test_vendors_series(name, data_directory):
    directory = data_directory / "formats" / f"dicom_{name}"
    expected = nib.load(directory / "expected.nii.gz")
    volume = mr.load(directory / "dicom")
    assert len(volume.names) == expected.shape[3]
    for t, values in enumerate(np.moveaxis(expected.get_fdata(), 3, 0)):
        assert_voxels_match(volume, values, expected.affine, t)


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_selected_series_opens_despite_damaged_series(tmp_path, damage):
    study = tmp_path / "study"
    save_dicom(study / "a", make_unique_values(), AFFINE, SeriesDescription="t2")
    file = save_dicom(
        study / "b", make_unique_values(), AFFINE, number=2, SeriesDescription="t1"
    )[3]
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-20])
    for channels in (None, ["t2", "t1"]):
        with pytest.raises(InputError, match=f"'t1' has .*{damage}"):
            mr.load(study, channels=channels)
    volume = mr.load(study, channels=["t2"])
    assert_voxels_match(volume, make_unique_values(), AFFINE)
    result = mr.cluster(volume, mr.KMeans(n_clusters=2))
    assert "channels=['t2']" in result.script().replace('"', "'")
    result.save(tmp_path / "out")
    assert_voxels_match(
        mr.load_result(tmp_path / "out").volume, make_unique_values(), AFFINE
    )


def test_a_dicomdir_opens_its_study(tmp_path):
    disc = FileSet()
    study = {"StudyDate": "20200101", "StudyTime": "12", "StudyID": "1"}
    for k in range(8):
        data = make_dicom_slice(
            make_unique_values()[..., k], AFFINE, k, InstanceNumber=k + 1, **study
        )
        data.StudyInstanceUID = "1.2"
        disc.add(data)
    disc.write(tmp_path)
    assert can_read(tmp_path / "DICOMDIR")
    assert_voxels_match(mr.load(tmp_path / "DICOMDIR"), make_unique_values(), AFFINE)
    assert_voxels_match(mr.load(tmp_path), make_unique_values(), AFFINE)


@pytest.mark.parametrize("suffix", [".img", ".IMG", ".001", ""])
@pytest.mark.parametrize("preamble", [True, False])
def test_dicom_is_detected_by_content(tmp_path, suffix, preamble):
    for k in range(8):
        data = make_dicom_slice(
            make_unique_values()[..., k], AFFINE, k, SpecificCharacterSet="ISO_IR 100"
        )
        if not preamble:
            del data.file_meta
        path = tmp_path / f"i{k}{suffix}"
        data.save_as(path, implicit_vr=not preamble, enforce_file_format=preamble)
    assert_voxels_match(mr.load(tmp_path), make_unique_values(), AFFINE)
    assert_voxels_match(
        mr.load(tmp_path / f"i0{suffix}"), make_unique_values()[..., :1], AFFINE
    )


def test_symlinks_are_followed_without_cycles(tmp_path):
    save_dicom(tmp_path / "store", make_unique_values(), AFFINE)
    save_dicom(
        tmp_path / "other", make_unique_values(), AFFINE, PatientID="someone else"
    )
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "t2").symlink_to(tmp_path / "store")
    (tmp_path / "store" / "up").symlink_to(tmp_path)
    assert_voxels_match(mr.load(tmp_path / "study"), make_unique_values(), AFFINE)


def test_no_patient_identifier_or_temporary_file_remains(tmp_path, monkeypatch, capfd):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    tags = {
        "SeriesDescription": "T2 Doe",
        "ProtocolName": "Jane",
        "ImageComments": "Doe",
    }
    save_series(
        tmp_path / "in", [make_unique_values()], AFFINE, CONSECUTIVE_NUMBERS[:1], **tags
    )
    result = mr.cluster(mr.load(tmp_path / "in"), mr.KMeans(n_clusters=2))
    result.save(tmp_path / "out", format="nii")
    written = b"".join(p.read_bytes() for p in (tmp_path / "out").glob("*.*"))
    written += "".join(capfd.readouterr()).encode()
    assert not [word for word in (b"Doe", b"Jane", b"PID90210") if word in written]
    save_compressed_series(tmp_path / "in", [b"no picture"] * 8, uid.JPEG2000, number=2)
    with pytest.raises(InputError, match="could not be decoded"):
        mr.load(tmp_path / "in")
    assert not list(scratch.iterdir())


def test_coils_that_share_instance_numbers_are_not_mixed(tmp_path):
    for k, coil in np.ndindex(8, 2):
        data = make_dicom_slice(
            make_unique_values(seed=coil)[..., k], AFFINE, k, InstanceNumber=k + 1
        )
        block = data.private_block(0x0051, "SIEMENS MR HEADER", create=True)
        block.add_new(0x0F, "LO", f"H{coil + 1}")
        data.save_as(tmp_path / f"{k}{(k + coil) % 2}.dcm", enforce_file_format=True)
    volume = mr.load(tmp_path)
    for coil in range(2):
        assert_voxels_match(volume, make_unique_values(seed=coil), AFFINE, coil)
