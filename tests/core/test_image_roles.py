"""Classification of images by name and by voxel values."""

import numpy as np
import pytest
from helpers import save_nifti
from scipy import ndimage

import napari_mrclust as mr
from napari_mrclust.brain.contrasts import get_contrast_hints
from napari_mrclust.core.image_names import get_contrast
from napari_mrclust.core.image_roles import (
    RESULT_MAPS,
    ImageRole,
    classify_image,
    has_mask_values,
    is_mask_name,
)
from napari_mrclust.core.matching import match_names
from napari_mrclust.model.maps import MAP_SPECS

NAMES_BY_ROLE = {
    ImageRole.MASK: "tumour_mask,ROI,seg,VOI,GTV,GTVp,CTV_1,tumorseg,contour,adc_mask",
    ImageRole.PHASE: "t1_ph,t2_e2_ph,sub-01_part-phase_T1w,part-real_T1w,t1_imaginary,"
    "sub-01_T1w_ph,t1_mprage phase (series 7),t1 real,t2 phase TE 4.9,t1 phase (2)",
    ImageRole.QUANTITATIVE: "adc,ADC_map,ep2ddiffADC,sub-01_T1map,T2 map,T2starmap,FA,"
    "dti_FA,CBF,Ktrans,ve,R2star,sub-01_acq-b_ADC",
    ImageRole.CHANNEL: "t1,PH_t1,real_t1,t1 in phase,t1_opposed_phase,t1_fa15,MD_t2,"
    "t1_arterial_phase,dce_phase_2,sub-01_acq-phase_T1w,sub-ADC_T1w,rCBV,adc_zscore,"
    "sub-01_acq-roi_T1w,part-mag_T1w,tumour_t2,dwi",
    ImageRole.REGION: "tumour,Tumor core,whole_tumour,brain,prostate",
    ImageRole.UNKNOWN: "uptake,reader1,FA_012",
}

MASK_NAMES = """mask brainmask T1_seg GOLD_STANDARD gold tumourROI sub-01_dseg
    aparc+aseg labels2 lesionMask lesion lesion2 lesion07_seg tissues groundtruth
    case_gt"""
SCAN_NAMES = """t1_masked T1_brain thyroid segue lesion07_t1 gt12_flair sub-roi_T1w
    sub-01_task-label_T2w soft_tissue_t2 goldberg_t1"""


@pytest.mark.parametrize("role", NAMES_BY_ROLE)
def test_name_determines_role(role):
    names = NAMES_BY_ROLE[role].split(",")
    assert {n: classify_image(n) for n in names} == dict.fromkeys(names, role)


def test_phase_image_has_no_contrast_and_is_excluded_from_tissues():
    assert not any(map(get_contrast, NAMES_BY_ROLE[ImageRole.PHASE].split(",")))
    assert get_contrast_hints(["t1", "t1_ph"]) == {"t1": "t1"}


@pytest.mark.parametrize(
    ("requested", "available"),
    [
        ("t1", "t1_ph"),
        ("T1w", "part-phase_T1w"),
        ("echo-4_T2starw", "echo-1_T2starw"),
        ("e4_t2star", "echo1_t2star"),
        ("acq-highres_T1w", "sub-02_acq-lowres_T1w"),
        ("mt-on_MTS", "mt-off_MTS"),
        ("b800_dwi", "b0_dwi"),
        ("ADC", "expADC"),
        ("T1_map", "T2_map"),
    ],
)
def test_different_scan_does_not_match(requested, available):
    with pytest.raises(mr.InputError, match="is missing"):
        match_names([available], [requested])


def test_interpolated_mask_has_mask_values_and_stripped_scan_does_not():
    mask = np.pad(np.ones((10, 10, 10)), 5)
    assert has_mask_values(ndimage.shift(mask, (0.4, 0.3, 0.2), order=1))
    assert not has_mask_values(mask * np.random.default_rng(0).random(mask.shape))


def test_directory_skips_phase_image_unless_requested(tmp_path):
    for seed, stem in enumerate(("t1", "t1_ph")):
        voxels = np.random.default_rng(seed).random((6, 6, 6))
        save_nifti(tmp_path / f"{stem}.nii", voxels)
    volume = mr.load(tmp_path)
    assert volume.names == ("t1",)
    assert "'t1_ph'" in volume.notes[-1]
    assert mr.load(tmp_path, channels=["t1_ph"]).names == ("t1_ph",)


@pytest.mark.parametrize(
    ("names", "expected"), [(MASK_NAMES, True), (SCAN_NAMES, False)]
)
def test_mask_terms_match_only_whole_words(names, expected):
    assert [name for name in names.split() if is_mask_name(name) != expected] == []


def test_result_maps_are_not_classified_as_scans():
    assert [n for n in MAP_SPECS if n not in RESULT_MAPS and not is_mask_name(n)] == []
