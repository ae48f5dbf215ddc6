"""Matching requested channel names to those of a scan."""

import pytest

import napari_mrclust as mr
from napari_mrclust.core.matching import match_names


@pytest.mark.parametrize(
    ("names", "requested", "expected"),
    [
        ("MPRAGE t2_tse_tra", "t2 t1", "t2_tse_tra MPRAGE"),
        ("sub-02_ce-gad_T1w sub-02_T1w", "t1 t1ce", "sub-02_T1w sub-02_ce-gad_T1w"),
        ("T1_FLAIR t2_space_da-fl", "flair", "t2_space_da-fl"),
        ("t1_mask MPRAGE", "t1", "MPRAGE"),
        ("p2_ADC_map p2_uptake", "uptake adc", "p2_uptake p2_ADC_map"),
        ("4-t2tsetra 7-ep2ddiffADC", "adc t2", "7-ep2ddiffADC 4-t2tsetra"),
        ("diff_ADC_tra diff_TRACEW", "adc", "diff_ADC_tra"),
        ("echo-1_T2w echo-2_T2w", "echo-2_T2w", "echo-2_T2w"),
    ],
)
def test_channels_match_by_name_and_then_by_contrast(names, requested, expected):
    assert match_names(names.split(), requested.split()) == expected.split()


@pytest.mark.parametrize(
    ("names", "requested", "message"),
    [
        ("ce-gad_T1w", "t1", "is missing"),
        ("t2_brain", "t1_brain", "is missing"),
        ("mp2rage_T1", "t1", "is missing"),
        ("MPRAGE SPGR", "t1", "more than one"),
    ],
)
def test_missing_or_ambiguous_contrast_raises(names, requested, message):
    with pytest.raises(mr.InputError, match=message):
        match_names(names.split(), [requested])
