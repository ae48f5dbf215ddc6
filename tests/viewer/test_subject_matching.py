"""The default selection of channels among the open images."""

import numpy as np
import pytest
from helpers import save_nifti
from napari.components import ViewerModel

import napari_mrclust as mr
from napari_mrclust.viewer.subject_matching import update_channel_selection


def select_channels(layers):
    selected = []
    for layer in layers:
        selected = update_channel_selection(selected, layer, is_selection_used=False)
    return selected


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("a/t1 a/t2 a/t1ce a/adc", 4),
        ("a/t1 a/t2 b/t1 b/t2", 2),
        ("a/t1 b/t2", 1),
        ("p1_t1 p1_t2 p2_t1 p2_t2", 2),
        ("sub-01_T1w sub-02_T2w", 1),
        ("sub-01_ses-1_T1w sub-01_ses-2_T2w", 1),
        ("sub-01_echo-1_T1w sub-01_echo-2_T1w", 2),
        ("anat/sub-01_T1w dwi/sub-01_adc", 2),
        ("T1/p1 T2/p1", 2),
        ("T1/p1 T1/p2", 1),
        ("T1/p1 T2/p2", 1),
        ("patient0 patient1", 1),
        ("alice bob", 1),
        ("p1_t1 p2_t2", 1),
        ("001_t1 002_t2", 1),
        ("t1_baseline t2_followup", 1),
        ("p1_t1 p1_uptake p1_washout", 3),
        ("t1 uptake", 2),
        ("sub-01_T1w sub-01_space-MNI152_T2w", 1),
        ("sub-01_chunk-1_T1w sub-01_chunk-2_T1w", 1),
    ],
)
def test_only_files_of_last_subject_are_selected(names, count, tmp_path, plugins):
    viewer = ViewerModel()
    for name in names.split():
        path = tmp_path / f"{name}.nii"
        path.parent.mkdir(exist_ok=True)
        save_nifti(path, np.ones((4, 5, 6), np.float32), np.eye(4))
        viewer.open(path, plugin="napari-mrclust")
    assert select_channels(viewer.layers) == list(viewer.layers)[-count:]


def test_scan_replaces_sample_selection_and_array_joins_it(head_files, plugins):
    viewer = ViewerModel()
    viewer.open_sample("napari-mrclust", "head")
    viewer.layers.remove("true labels")
    assert len(select_channels(viewer.layers)) == 4
    (scan,) = viewer.open(head_files[0], plugin="napari-mrclust")
    squared = viewer.add_image(np.square(scan.data, dtype=float))
    assert select_channels(viewer.layers) == [scan, squared]


def test_run_names_include_subject_after_first_subject(tmp_path):
    viewer, image = ViewerModel(), np.random.default_rng(0).random((4, 5, 6))
    for subject in ("a", "a", "b", "b"):
        path = tmp_path / subject / "anat" / "t1.nii.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        session = mr.show(mr.cluster(save_nifti(path, image)), viewer)
    endings = [run.name.partition("classes")[2] for run in session.runs]
    assert endings == ["", "", " in b", " in b"]
