"""A DICOM Segmentation refers to the series that was clustered, or is refused."""

import shutil

import numpy as np
import pytest
from image_files import edit_json, make_affine, make_unique_values, save_dicom
from napari.layers import Layer
from pydicom import dcmread
from pydicom.dataset import Dataset

import napari_mrclust as mr
from napari_mrclust.core.errors import InputError
from napari_mrclust.io.formats.dicom import read_legacy_studies
from napari_mrclust.io.loading import combine_volumes
from napari_mrclust.viewer.reader import read_layers


def cluster_two_classes(volume):
    return mr.cluster(volume, mr.KMeans(n_clusters=2), mask="none")


def remove_references(directory):
    """Make the record what file format 2 wrote."""
    edit_json(directory / "result.json", _remove_series)


def _remove_series(document):
    record = next(
        (v for v in document.values() if isinstance(v, dict) and "series" in v),
        document,
    )
    del record["series"]


def prepare_result(tmp_path, route):
    """Cluster ``in``, and return a function that gives the result later."""
    source = tmp_path / "in"
    if route == "layers":
        layers = [Layer.create(*layer_data) for layer_data in read_layers(str(source))]
        layers[0].name = "renamed"
        source = mr.from_layers(layers)
    result = cluster_two_classes(source)
    if route in ("memory", "layers"):
        return lambda: result
    result.save(tmp_path / "out")
    if route == "legacy":
        remove_references(tmp_path / "out")
    return lambda: mr.load_result(tmp_path / "out")


@pytest.mark.parametrize(
    ("route", "change"),
    [
        *(
            (r, c)
            for r in ("memory", "layers", "saved")
            for c in ("id", "uid", "voxels")
        ),
        ("legacy", "voxels"),
    ],
)
def test_replaced_series_is_refused(tmp_path, route, change):
    files = save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    get_result = prepare_result(tmp_path, route)
    get_result().export(tmp_path / "before.dcm")
    data = {file: dcmread(file) for file in files}
    for file, each in data.items():
        if change == "id":
            each.PatientID = "OTHER"
        elif change == "uid":
            each.StudyInstanceUID = "1.7"
        else:
            each.PixelData = each.PixelData[2:] + each.PixelData[:2]
        each.save_as(file)
    with pytest.raises(InputError, match=r"that was clustered as .* is not in"):
        get_result().export(tmp_path / "after.dcm")
    assert not (tmp_path / "after.dcm").exists()


@pytest.mark.parametrize("route", ["memory", "layers", "saved", "legacy"])
@pytest.mark.parametrize("patient_id", ["PID90210", "OTHER"])
def test_added_study_is_ignored(tmp_path, route, patient_id):
    save_dicom(
        tmp_path / "in" / "b",
        make_unique_values(),
        make_affine(),
        number=5,
        StudyInstanceUID="1.5",
    )
    get_result = prepare_result(tmp_path, route)
    tags = {"number": 2, "StudyInstanceUID": "1.6", "PatientID": patient_id}
    save_dicom(tmp_path / "in" / "a", make_unique_values(seed=1), make_affine(), **tags)
    result = get_result()
    assert result.has_sources
    seg = dcmread(result.export(tmp_path / "seg.dcm"))
    assert (seg.PatientID, seg.StudyInstanceUID) == ("PID90210", "1.5")
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.3.5"


def test_moved_series_is_accepted_and_the_record_has_no_patient_id(tmp_path):
    save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    cluster_two_classes(tmp_path / "in").save(tmp_path / "out")
    assert "PID90210" not in (tmp_path / "out" / "result.json").read_text()
    moved = shutil.move(tmp_path / "in", tmp_path / "moved")
    result = mr.load_result(tmp_path / "out", moved)
    assert dcmread(result.export(tmp_path / "seg.dcm")).PatientID == "PID90210"


def test_legacy_channel_names_and_values_reopen_and_save_again(tmp_path):
    mapping = Dataset()
    mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept = 0.001, 0.0
    tags = {"Manufacturer": "Philips", "RealWorldValueMappingSequence": [mapping]}
    source = tmp_path / "in"
    save_dicom(source / "a", make_unique_values(), make_affine(), **tags)
    phase = ["ORIGINAL", "PRIMARY", "P"]
    save_dicom(
        source / "b",
        make_unique_values(seed=1),
        make_affine(),
        number=2,
        ImageType=phase,
    )
    volume = combine_volumes(read_legacy_studies(source)[0], None, None)
    cluster_two_classes(mr.Volume(volume.channels, volume.grid, (source,))).save(
        tmp_path / "old"
    )
    remove_references(tmp_path / "old")
    mr.load_result(tmp_path / "old").save(tmp_path / "new")
    for name in ("old", "new"):
        result = mr.load_result(tmp_path / name)
        assert result.volume.names == ("scan (series 1)", "scan (series 2)")
        assert np.max(result.volume["scan (series 1)"]) == make_unique_values().max()
        assert "scan phase" in result.script()
        result.export(tmp_path / f"{name}.dcm")
