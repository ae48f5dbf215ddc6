"""Removed lesions at another sensitivity, on a synthetic evidence map."""

from dataclasses import replace

import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.edits.lesions import MarkLesions, Sensitivity
from napari_mrclust.model.lesion_evidence import LESION_DRAWING, encode_lesions
from napari_mrclust.model.step import Class
from napari_mrclust.results.editing import append_step

SHAPE = (9, 40, 40)
LARGE, NEIGHBOR, FAINT = (4, 5, 5), (4, 5, 35), (4, 20, 20)


def make_evidence():
    """Return evidence from 0 to 1, and the extent of the large lesion at 0.7.

    The large lesion is L-shaped, and the faint one lies in its bounding box. A bridge
    of low evidence joins the large lesion to its neighbor at a sensitivity of 0.9.
    """
    evidence = np.zeros(SHAPE)
    evidence[2:7, 3:30, 3:8] = evidence[2:7, 3:8, 3:30] = 0.4
    evidence[3:6, 4:29, 4:7] = evidence[3:6, 4:7, 4:29] = 0.9
    large_extent = evidence > 0
    evidence[4, 5, 30:33] = 0.15
    evidence[2:7, 3:8, 33:38] = 0.4
    evidence[3:6, 4:7, 34:37] = 0.9
    evidence[3:6, 19:22, 19:22] = 0.4
    return evidence, large_extent


EVIDENCE, LARGE_EXTENT = make_evidence()


@pytest.fixture(scope="module")
def result():
    values = np.random.default_rng(0).normal(100, 20, SHAPE).astype(np.float32)
    volume = mr.Volume.from_arrays({"t1": values})
    clustered = mr.cluster(volume, "fcm", mask=np.ones(SHAPE, bool))
    step = MarkLesions(classes=(Class.from_label(4, np.zeros(1), 0.01),))
    drawing = encode_lesions(np.full(SHAPE, 4, np.uint8), EVIDENCE)
    return append_step(clustered, step, drawing, None)


def get_lesion_mask(result):
    return np.asarray(result.labels) == 4


REMOVALS = {
    "reject": lambda result: result.judge(LARGE, "rejected"),
    "remove_component": lambda result: result.remove_component(LARGE),
    "erase": lambda result: result.erase(LARGE_EXTENT),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_only_the_removed_lesion_is_excluded(result, removal):
    raised = REMOVALS[removal](result).with_sensitivity(0.7)
    expected = (EVIDENCE > 0.3) & ~LARGE_EXTENT
    np.testing.assert_array_equal(get_lesion_mask(raised), expected)
    lowered = raised.with_sensitivity(0.5)
    np.testing.assert_array_equal(get_lesion_mask(lowered), expected & (EVIDENCE > 0.5))
    np.testing.assert_array_equal(get_lesion_mask(lowered.undo()), expected)


def test_lesion_that_merges_with_a_rejected_one_still_grows(result):
    lesion_mask = get_lesion_mask(result.judge(LARGE, "rejected").with_sensitivity(0.9))
    assert lesion_mask[2:7, 3:8, 33:38].all()
    assert not lesion_mask[LARGE_EXTENT].any()


def test_dropped_island_does_not_refill(result):
    raised = result.drop_islands([4], ml=0.05).with_sensitivity(0.7)
    assert not get_lesion_mask(raised)[:, :, 33:].any()
    assert get_lesion_mask(raised)[FAINT]


def test_painting_normal_tissue_excludes_no_lesion(result):
    other_label = int(np.asarray(result.labels)[FAINT]) % 3 + 1
    expected = EVIDENCE > 0.3
    expected[FAINT] = False
    raised = result.paint([FAINT], other_label).with_sensitivity(0.7)
    np.testing.assert_array_equal(get_lesion_mask(raised), expected)


def test_reopened_lesion_is_restored_at_the_current_sensitivity(result, tmp_path):
    raised = result.judge(LARGE, "rejected").judge(NEIGHBOR, "rejected")
    raised.with_sensitivity(0.7).save(tmp_path / "out")
    restored = mr.load_result(tmp_path / "out", result.volume).judge(LARGE, None)
    expected = EVIDENCE > 0.3
    expected[:, :, 33:] = False
    np.testing.assert_array_equal(get_lesion_mask(restored), expected)


def test_format_2_sensitivity_step_still_holds_the_bounding_box(result):
    rejected = result.judge(LARGE, "rejected")
    saved = append_step(rejected, Sensitivity(value=0.7), None, None)
    assert not get_lesion_mask(saved)[FAINT]
    assert get_lesion_mask(saved.with_sensitivity(0.7))[FAINT]


def test_rejection_does_not_apply_to_another_scan(result):
    segmentation = result.judge(LARGE, "rejected").with_sensitivity(0.7).segmentation
    drawings = {LESION_DRAWING: segmentation.scan.drawings[LESION_DRAWING]}
    other = replace(segmentation, scan=replace(segmentation.scan, drawings=drawings))
    applied = replace(result, segmentation=other)
    np.testing.assert_array_equal(get_lesion_mask(applied), EVIDENCE > 0.3)
