import pytest

import napari_mrclust as mr
from napari_mrclust.brain.contrasts import get_contrast_hints
from napari_mrclust.core.image_names import get_contrast

SPELLINGS = {
    "t1": "T1 sub-01_T1w study1_T1W GLI-001-t1n t1_mprage_sag T1_FLAIR t1_masked",
    "t2": "t2 sub-02_acq-tse_T2w Brats18_2013_3_1_t2 GLI-001-t2w",
    "pd": "PD sub-01_PDw proton_density",
    "flair": "FLAIR sub-01_FLAIR T2_FLAIR T2FLAIR GLI-001-t2f t2_tirm_dark-fluid",
    "t1ce": "t1ce T1c T1Gd sub-01_ce-gad_T1w T1_post T1+C sub-01_ce-Gadovist_T1w",
    None: "scan channel_1 T2star T2* T1map t1_t2 rapid t12 dwi PD_012 "
    "t1_mp2rage_INV2 sub-01_inv-1_MP2RAGE t1_mp2rage_sag_T1_Images mp2rage_T1 "
    "t2_fl2d_hemo t2_stir",
}


@pytest.mark.parametrize(("contrast", "names"), SPELLINGS.items())
def test_contrast_is_parsed_from_name(contrast, names):
    assert {n: get_contrast(n) for n in names.split()} == dict.fromkeys(
        names.split(), contrast
    )


@pytest.mark.parametrize(
    ("name", "contrast"),
    [
        ("sub-PD01_T1w", "t1"),
        ("sub-01_space-T1w_T2w", "t2"),
        ("PD_012_t1", "t1"),
        ("PD-7_T2_FLAIR", "flair"),
        ("012_PD", "pd"),
        ("t2_space_da-fl_sag_p2", "flair"),
        ("t1_mp2rage_sag_UNI_Images", "t1"),
        ("sub-pd_ses-t2_T1w", "t1"),
        ("sub-01_ses-post_T1w", "t1"),
        ("sub-gt_task-roi_T2w", "t2"),
    ],
)
def test_subjects_and_bids_entities_are_not_contrasts(name, contrast):
    assert get_contrast_hints([name]) == {name: contrast}


def test_masks_and_segmentations_are_excluded():
    names = ["seg", "T1", "GOLD_STANDARD", "t1_brainmask", "tissues", "labels", "x_t2"]
    assert get_contrast_hints(names) == {"T1": "t1", "x_t2": "t2"}
    assert get_contrast_hints(names, ["pd", "flair"]) == {"T1": "pd", "x_t2": "flair"}
    assert get_contrast_hints(["mask", "T1"], {"mask": "T2w"}) == {
        "mask": "t2",
        "T1": "t1",
    }


@pytest.mark.parametrize(
    ("names", "contrasts", "message"),
    [
        (["a", "b"], ["t1"], "one contrast for each"),
        (["a"], ["dwi"], "'dwi' is not a contrast"),
        (["a"], {"b": "t1"}, "no channel 'b'"),
        (["seg"], None, "Only masks"),
    ],
)
def test_invalid_contrasts_argument_raises(names, contrasts, message):
    with pytest.raises(mr.InputError, match=message):
        get_contrast_hints(names, contrasts)
