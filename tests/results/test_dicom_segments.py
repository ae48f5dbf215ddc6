"""The frame references and algorithm types of a DICOM Segmentation."""

import numpy as np
import pytest
from image_files import make_affine, make_unique_values, save_dicom
from pydicom import dcmread

import napari_mrclust as mr


def test_frames_have_the_rounded_positions_of_their_sources(tmp_path):
    positions = {}
    for index, file in enumerate(
        save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    ):
        data = dcmread(file)
        data.ImagePositionPatient = [round(v, 2) for v in data.ImagePositionPatient]
        data.ImageOrientationPatient[0] = round(
            data.ImageOrientationPatient[0], 6 + index % 2
        )
        data.save_as(file)
        positions[data.SOPInstanceUID] = data.ImagePositionPatient
    result = mr.cluster(tmp_path / "in", mr.KMeans(n_clusters=3), mask="none")
    frames = dcmread(result.export(tmp_path / "a.dcm")).PerFrameFunctionalGroupsSequence
    assert len(frames) == 24
    for frame in frames:
        (source,) = frame.DerivationImageSequence[0].SourceImageSequence
        assert source.SpatialLocationsPreserved == "YES"
        expected = positions[source.ReferencedSOPInstanceUID]
        assert frame.PlanePositionSequence[0].ImagePositionPatient == expected


def relabel_one_voxel(result, old_label, new_label):
    labels = np.array(result.labels)
    labels[tuple(np.argwhere(labels == old_label)[0])] = new_label
    return result.with_labels(labels)


def paint_one_voxel(result, old_label, new_label):
    return result.paint(
        np.argwhere(np.asarray(result.labels) == old_label)[:1], new_label
    )


@pytest.mark.parametrize("edit", [relabel_one_voxel, paint_one_voxel])
def test_algorithm_type_follows_the_edited_voxels(tmp_path, edit):
    def export_types(result):
        path = result.export(tmp_path / "a.dcm", overwrite=True)
        return [s.SegmentAlgorithmType for s in dcmread(path).SegmentSequence]

    auto, semi = "AUTOMATIC", "SEMIAUTOMATIC"
    save_dicom(tmp_path / "in", make_unique_values(), make_affine())
    result = mr.cluster(tmp_path / "in", mr.KMeans(n_clusters=3), mask="none")
    assert export_types(result.rename(1, "Fluid")) == [auto] * 3
    assert export_types(edit(result, 1, 2)) == [semi, semi, auto]
    assert export_types(edit(result, 2, 0)) == [auto, semi, auto]
    painted = edit(result, 1, 4)
    assert export_types(painted) == [semi, auto, auto, "MANUAL"]
    assert export_types(painted.merge([3, 4])) == [semi, auto, semi]
    assert export_types(painted.undo()) == [auto] * 3
    reopened = mr.load_result(painted.save(tmp_path / "out"))
    assert export_types(reopened) == [semi, auto, auto, "MANUAL"]
