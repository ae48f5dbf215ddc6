import json
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti
from scipy import ndimage

import napari_mrclust as mr
from napari_mrclust.brain.atlas_fit import AtlasFit
from napari_mrclust.brain.lesions import crop
from napari_mrclust.io.tables import format_cell

ALL_CONTRASTS = ("T1", "T2", "FLAIR", "T1ce")
SHAPE = (72, 88, 72)
OEDEMA = {"T1": 520, "T2": 760, "FLAIR": 950, "T1ce": 520}


@cache
def make_scan(lesion, shape=SHAPE):
    """Channels, brain mask, true labels and spacing of a shaded phantom."""
    phantom = mr.make_phantom(shape, lesion=lesion, bias=0.2, channels=ALL_CONTRASTS)
    arrays = {name: np.asarray(a) for name, a in phantom.volume.channels.items()}
    truth = np.asarray(phantom.labels)
    return arrays, np.asarray(phantom.brain), truth, phantom.volume.spacing


def make_volume(arrays, spacing=None, names=ALL_CONTRASTS):
    return mr.Volume.from_arrays(
        {name: arrays[name] for name in names}, spacing=spacing or make_scan(False)[3]
    )


def segment_lesions(*args, mask=None, **options):
    return mr.segment_tissues(make_volume(*args), mask, pathology=True, **options)


def get_lesion_mask(result):
    return np.asarray(result.labels) >= 4


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def make_ball_mask(centres, radius):
    """Centres are in mm from the middle of the phantom."""
    coordinates = np.moveaxis(np.indices(SHAPE), 0, -1) - np.divide(SHAPE, 2) + 0.5
    coordinates *= make_scan(False)[3]
    return np.any(
        [np.linalg.norm(coordinates - c, axis=-1) < radius for c in centres], 0
    )


def with_oedema(region, lesion=False):
    return {n: np.where(region, OEDEMA[n], a) for n, a in make_scan(lesion)[0].items()}


def find_deepest_white_matter():
    """In the back of the upper half, clear of the brainstem and of the tumour."""
    _, _, truth, spacing = make_scan(False)
    depth = ndimage.distance_transform_edt(truth == 3, spacing)
    depth[: SHAPE[0] // 2] = depth[:, SHAPE[1] // 2 :] = 0
    return (
        np.unravel_index(depth.argmax(), SHAPE) - np.divide(SHAPE, 2) + 0.5
    ) * spacing


@pytest.fixture(scope="module")
def result():
    return segment_lesions(make_scan(True)[0])


@pytest.fixture(scope="module")
def healthy():
    return segment_lesions(make_scan(False)[0])


def test_the_tumour_and_its_parts_are_named(result):
    arrays, _, truth, _ = make_scan(True)
    labels = np.asarray(result.labels)
    rim = (truth == 4) & (arrays["T1ce"] > 750)
    assert compute_dice(labels >= 4, truth == 4) > 0.85
    assert compute_dice(labels == 5, rim) > 0.8
    assert (
        compute_dice(
            labels >= 5, ndimage.binary_fill_holes(ndimage.binary_closing(rim))
        )
        > 0.8
    )
    assert list(result.classes["name"][3:]) == ["Abnormal", "Enhancing", "Core"]
    assert result.centers[4, 3] > 1.5 * result.centers[5, 3]
    assert any("not a medical device" in note for note in result.notes)


def test_a_healthy_head_has_an_empty_table(healthy):
    assert not get_lesion_mask(healthy).any()
    assert healthy.lesions.empty
    assert healthy.lesion_summary()["lesion load (mL)"] == 0


def test_the_sensitivity_is_a_threshold_on_the_evidence(result):
    evidence, sizes = np.asarray(result.lesion_evidence), []
    assert 0 == evidence.min() < evidence.max() < 1
    for value in (0, 0.2, 0.5, 0.9):
        lesion_mask = get_lesion_mask(result.with_sensitivity(value))
        np.testing.assert_array_equal(lesion_mask, evidence > 0.995 - value)
        sizes.append(lesion_mask.sum())
    assert sizes == sorted(set(sizes))


def test_with_sensitivity_equals_sensitivity_argument(result):
    later = result.with_sensitivity(0.8)
    np.testing.assert_array_equal(
        later.labels, segment_lesions(make_scan(True)[0], sensitivity=0.8).labels
    )
    assert (later.sensitivity, later.undo().sensitivity) == (0.8, 0.5)
    np.testing.assert_array_equal(later.undo().labels, result.labels)
    assert np.asarray(result.undo().labels).max() == 3
    assert "result.with_sensitivity(0.8)" in later.script()


def test_edits_persist_after_sensitivity_change(result):
    voxel = tuple(np.argwhere(np.asarray(result.labels) == 5)[0].tolist())
    edited = result.paint([voxel], 3).with_sensitivity(0.9)
    assert edited.labels[voxel].compute() == 3


def test_a_rejected_lesion_leaves_no_rim_at_a_higher_sensitivity(result):
    voxel = result.findings().iloc[0]["voxel"]
    rejected = result.judge(voxel, "rejected").with_sensitivity(0.9)
    near = ndimage.binary_dilation(make_scan(True)[2] == 4, iterations=3)
    assert not (get_lesion_mask(rejected) & near).any()


@pytest.mark.parametrize("value", [-0.1, 50, np.nan, "high", None, True])
def test_invalid_sensitivity_raises(result, value):
    with pytest.raises(mr.InputError, match="from 0 to 1"):
        result.with_sensitivity(value)


def test_missing_evidence_error_names_pathology_option(result):
    with pytest.raises(mr.InputError, match="pathology=True"):
        result.undo().with_sensitivity(0.7)
    with pytest.raises(mr.InputError, match="pathology=True"):
        result.undo().raster("lesion_evidence")


def test_evidence_round_trips_through_save(result, tmp_path):
    output_directory = result.with_sensitivity(0.8).save(tmp_path / "out", report=True)
    reopened = mr.load_result(output_directory, result.volume)
    assert reopened.sensitivity == 0.8
    np.testing.assert_array_equal(reopened.lesion_evidence, result.lesion_evidence)
    np.testing.assert_array_equal(reopened.with_sensitivity(0.5).labels, result.labels)
    table = mr.load_result(output_directory).lesions
    assert table.equals(result.with_sensitivity(0.8).lesions)


def test_apply_detects_lesions_per_scan(result, healthy):
    assert not get_lesion_mask(mr.apply(result, healthy.volume)).any()
    applied = mr.apply(healthy.with_sensitivity(0.6), result.volume)
    assert compute_dice(get_lesion_mask(applied), make_scan(True)[2] == 4) > 0.85
    assert applied.sensitivity == 0.6
    assert not any("drawn on the fitted scan" in note for note in applied.notes)


@pytest.mark.parametrize(
    "names", [("FLAIR",), ("T1", "T2"), ("T2",), ("T1", "T1ce")], ids="+".join
)
def test_contrast_subsets_separate_patient_from_control(names):
    patient = segment_lesions(make_scan(True)[0], None, names)
    min_dice = 0.75 if {"T2", "FLAIR"} & set(names) else 0.4  # T1ce shows no oedema
    assert compute_dice(get_lesion_mask(patient), make_scan(True)[2] == 4) > min_dice
    assert (5 in patient.model.labels) == ("T1ce" in names)
    assert any("Without FLAIR" in n for n in patient.notes) == ("FLAIR" not in names)
    assert not get_lesion_mask(segment_lesions(make_scan(False)[0], None, names)).any()


def test_t1_alone_raises():
    with pytest.raises(mr.InputError, match=r"need a FLAIR, T2 or T1ce.*'T1'"):
        segment_lesions(make_scan(True)[0], None, ("T1",))


def test_tiny_mask_raises():
    tiny = np.zeros(SHAPE, bool)
    tiny[30:36, 40:46, 30:36] = True
    with pytest.raises(mr.InputError, match="too small"):
        segment_lesions(make_scan(True)[0], mask=tiny)


def test_thick_slices_and_a_single_slice_without_the_atlas():
    arrays, brain, truth, spacing = make_scan(True, (26, 110, 90))
    assert (
        compute_dice(get_lesion_mask(segment_lesions(arrays, spacing)), truth == 4)
        > 0.85
    )
    z = [(truth == 4).sum(axis=(1, 2)).argmax()]
    one = {name: array[z] for name, array in arrays.items()}
    result = segment_lesions(one, (1, 2, 2), mask=brain[z])
    assert compute_dice(get_lesion_mask(result), truth[z] == 4) > 0.85
    assert any("Without the atlas" in note for note in result.notes)
    assert list(result.lesions["lobe"]) == [""]


def test_detection_is_invariant_to_units_and_nan_background(result):
    arrays, brain, _, _ = make_scan(True)
    scaled = {n: np.where(brain, (a - 500.0) / 1e4, np.nan) for n, a in arrays.items()}
    assert (
        compute_dice(
            get_lesion_mask(segment_lesions(scaled, mask=brain)),
            get_lesion_mask(result),
        )
        > 0.95
    )


def test_symmetric_midline_tumour_is_detected():
    tumour = make_ball_mask([(30, 25, -10), (30, 25, 10)], 16)
    assert (
        compute_dice(get_lesion_mask(segment_lesions(with_oedema(tumour))), tumour)
        > 0.85
    )


@pytest.mark.parametrize("mass", [False, True], ids=["alone", "beside a mass"])
def test_small_bilateral_lesions_are_detected(mass):
    spots = make_ball_mask(
        [find_deepest_white_matter(), find_deepest_white_matter() * (1, 1, -1)], 4
    )
    lesion_mask = get_lesion_mask(segment_lesions(with_oedema(spots, mass)))
    far = ~ndimage.binary_dilation(make_scan(mass)[2] == 4, iterations=2)
    assert compute_dice(lesion_mask & far, spots & far) > 0.7


def test_table_reports_location_of_painted_lesions():
    phantom = mr.make_phantom(SHAPE, channels=("T1",))
    tissues = mr.segment_tissues(phantom.volume)
    structures, table = np.asarray(tissues.structure_labels), tissues.structures

    def select_structure(name, side):
        return (
            structures == table.query("name == @name and side == @side")["label"].item()
        )

    def find_deepest_voxel(region):
        depth = ndimage.distance_transform_edt(region)
        return np.unravel_index(depth.argmax(), SHAPE)

    near_ventricle = ndimage.binary_dilation(
        select_structure("Lateral ventricle", "right")
    )
    near_cortex = ndimage.binary_erosion(
        select_structure("Occipital lobe grey matter", "left")
    )
    near_cortex = ndimage.binary_dilation(near_cortex, iterations=2)
    expected = {
        ("left", "frontal", "deep"): find_deepest_voxel(
            select_structure("Frontal lobe white matter", "left")
        ),
        ("right", "frontal", "periventricular"): find_deepest_voxel(
            near_ventricle & select_structure("Frontal lobe white matter", "right")
        ),
        ("left", "occipital", "juxtacortical"): find_deepest_voxel(
            near_cortex & select_structure("Occipital lobe white matter", "left")
        ),
        ("right", "cerebellum", "infratentorial"): find_deepest_voxel(
            select_structure("Cerebellum grey matter", "right")
        ),
    }
    lesions = tissues.paint(list(expected.values()), 4).lesions
    voxels = lesions[["voxel z", "voxel y", "voxel x"]].itertuples(
        index=False, name=None
    )
    named = lesions[["side", "lobe", "location"]].itertuples(index=False, name=None)
    assert dict(zip(named, voxels, strict=True)) == expected
    np.testing.assert_allclose(lesions["mL"], phantom.volume.grid.voxel_ml)


@pytest.mark.parametrize(
    "has_lesion_mask", [False, True], ids=["detected", "has_lesion_mask"]
)
def test_tumour_does_not_distort_atlas_bias_or_centres(has_lesion_mask):
    tumour = make_ball_mask([(25, 10, 30)], 28) & (make_scan(False)[2] > 0)
    before = mr.segment_tissues(make_volume(make_scan(False)[0], names=["FLAIR"]))
    patient = make_volume(with_oedema(tumour), names=["FLAIR"])
    options = {"lesion_mask": tumour} if has_lesion_mask else {"pathology": True}
    after, uncorrected = (
        mr.segment_tissues(patient, **options),
        mr.segment_tissues(patient),
    )
    assert compute_dice(get_lesion_mask(after), tumour) > (
        0.999 if has_lesion_mask else 0.85
    )
    inside = np.array(np.nonzero(tumour), np.float32)

    def to_mni(result):
        return result.segmentation.scan.find_estimate(AtlasFit).to_mni(inside)

    shifts = [
        np.linalg.norm(to_mni(r) - to_mni(before), axis=0).mean()
        for r in (after, uncorrected)
    ]
    assert shifts[0] < min(2.5, 0.7 * shifts[1])
    fields = [np.asarray(r.bias_field)[0][tumour].mean() for r in (before, after)]
    assert fields[1] == pytest.approx(fields[0], rel=0.03)
    np.testing.assert_allclose(after.centers[1:3], before.centers[1:3], rtol=0.02)


def test_lesion_mask_is_merged_with_detections(result):
    user_lesions = make_ball_mask([find_deepest_white_matter() * (1, -1, 1)], 6)
    both = segment_lesions(make_scan(True)[0], lesion_mask=user_lesions)
    assert (
        compute_dice(get_lesion_mask(both), get_lesion_mask(result) | user_lesions)
        > 0.95
    )
    np.testing.assert_array_equal(
        get_lesion_mask(both.with_sensitivity(0)), user_lesions
    )


def test_whole_brain_lesion_mask_raises():
    with pytest.raises(mr.InputError, match="covers the whole brain"):
        mr.segment_tissues(
            make_volume(make_scan(True)[0]), lesion_mask=np.ones(SHAPE, bool)
        )


def test_downsampled_evidence_is_independent_of_slicing(monkeypatch):
    monkeypatch.setattr(crop, "_MAX_VOXELS", 200_000)
    arrays, _, truth, spacing = make_scan(True, (45, 176, 144))
    result = segment_lesions(arrays, spacing, ("FLAIR", "T1ce"))
    evidence = pickle.loads(pickle.dumps(result.raster("lesion_evidence")))
    whole = np.asarray(evidence)
    assert compute_dice(whole >= 0.5, truth == 4) > 0.85
    for axis, n in enumerate(whole.shape):
        planes = [evidence[(slice(None),) * axis + (i,)] for i in range(n)]
        np.testing.assert_array_equal(np.stack(planes, axis), whole)


@pytest.fixture
def study(tmp_path):
    """One patient's files, with the true outline as ``known``."""
    phantom = mr.make_phantom((48, 58, 48), lesion=True, channels=("T1", "FLAIR"))
    lesion_mask = (np.asarray(phantom.labels) == 4).astype(np.uint8)
    (subject_directory := tmp_path / "study" / "a").mkdir(parents=True)
    for name, array in {**phantom.volume.channels, "known": lesion_mask}.items():
        path = subject_directory / f"{name}.nii.gz"
        save_nifti(path, np.asarray(array).T, phantom.volume.grid.affine)
    return subject_directory, lesion_mask.sum() * phantom.volume.grid.voxel_ml


def test_the_command_saves_the_table_and_reports_the_load(study, mrclust, tmp_path):
    files, out = [study[0] / f"{n}.nii.gz" for n in ("T1", "FLAIR")], tmp_path / "out"
    options = ["--pathology", "--sensitivity", 0.7, "--report", "-o", out]
    assert mrclust("tissues", *files, *options).code == 0
    result, table = mr.load_result(out), pd.read_csv(out / "lesions.csv")
    summary = json.loads((out / "metrics.json").read_text())["lesions"]
    assert (summary["lesions"], summary["sensitivity"]) == (len(table), 0.7)
    load = get_lesion_mask(result).sum() * result.volume.grid.voxel_ml
    assert summary["lesion load (mL)"] == pytest.approx(load)
    assert table["mL"].sum() == pytest.approx(load, rel=1e-4)
    assert load == pytest.approx(study[1], rel=0.25)
    assert f"a load of {format_cell(load)} mL" in (out / "report.html").read_text()


def test_a_batch_finds_each_subjects_lesion_mask(study, mrclust, tmp_path):
    options = ["--lesion-mask", "known.nii.gz", "-o", tmp_path / "out"]
    assert mrclust("batch", "tissues", study[0].parent, *options).code == 0
    (row,) = pd.read_csv(tmp_path / "out" / "cohort.csv").to_dict("records")
    assert row["lesion load (mL)"] == pytest.approx(study[1], rel=1e-3)
    assert (
        row["lesions"] == row["periventricular lesions"] + row["juxtacortical lesions"]
    )
    assert row["channels"].count(",") == 1
