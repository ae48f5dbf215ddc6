from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

import napari_mrclust as mr


def extract_brain(volume):
    result = mr.cluster(volume, mask="brain")
    return np.asarray(result.labels) > 0, " ".join(result.notes)


@pytest.mark.parametrize(
    ("shape", "channels", "min_dice"),
    [
        ((60, 72, 60), ("PD", "T1", "T2"), 0.98),
        ((60, 72, 60), ("T1",), 0.95),
        ((60, 72, 60), ("T2",), 0.95),
        ((60, 72, 60), ("FLAIR",), 0.94),
        ((30, 110, 90), ("T1", "T2"), 0.97),
    ],
    ids=str,
)
def test_extraction_tolerates_bias_and_tumour(shape, channels, min_dice):
    phantom = mr.make_phantom(shape, channels=channels, bias=0.15, lesion=True)
    brain_mask, notes = extract_brain(phantom.volume)
    true, tumour = np.asarray(phantom.brain), np.asarray(phantom.labels) == 4
    assert 2 * (brain_mask & true).sum() / (brain_mask.sum() + true.sum()) > min_dice
    assert (brain_mask & tumour).sum() >= 0.97 * tumour.sum()
    assert "extracted with the atlas" in notes


@pytest.mark.parametrize("fill", [0, np.nan])
def test_stripped_scan_keeps_all_brain_voxels(head, fill):
    t1 = np.where(head.brain, head.volume["T1"], fill)
    brain_mask, notes = extract_brain(replace(head.volume, channels={"T1": t1}))
    assert np.array_equal(brain_mask, head.brain)
    assert "no skull" in notes


def test_zero_background_is_not_mistaken_for_skull_stripping(head):
    channels = {k: v * (head.truth > 0) for k, v in head.volume.channels.items()}
    brain_mask, _ = extract_brain(replace(head.volume, channels=channels))
    assert (brain_mask != head.brain).sum() < 0.08 * head.brain.sum()


def test_extraction_is_independent_of_chunking(head):
    chunks = {k: da.from_array(v, 17) for k, v in head.volume.channels.items()}
    brain_mask, _ = extract_brain(replace(head.volume, channels=chunks))
    assert np.array_equal(brain_mask, extract_brain(head.volume)[0])


def test_wrong_voxel_size_is_reported(head):
    tiny = mr.Volume.from_arrays(dict(head.volume.channels), spacing=(0.05,) * 3)
    with pytest.raises(mr.InputError, match="voxel size"):
        extract_brain(tiny)


def test_the_mask_is_saved_for_the_user_and_reopening_does_not_need_it(head, tmp_path):
    result = mr.cluster(head.volume, mask="brain")
    path, labels = result.save(tmp_path) / "mask.nii.gz", np.asarray(result.labels)
    assert np.array_equal(mr.load(path)["mask"], labels > 0)
    path.unlink()
    merged = mr.load_result(tmp_path, head.volume).merge([1, 2])
    assert np.array_equal(np.asarray(merged.labels) > 0, labels > 0)
    merged.save(tmp_path, overwrite=True)
    assert np.array_equal(mr.load(path)["mask"], labels > 0)


@pytest.mark.parametrize("mask", ["brain", "auto"])
def test_a_moved_channel_does_not_widen_a_stripped_brain(head, mask):
    t1, t2 = (head.volume[name] * head.brain for name in ("T1", "T2"))
    t2 = ndimage.shift(t2.astype(np.float32), (0, 0.6, 0.4), order=1)
    volume = replace(head.volume, channels={"T1": t1, "T2": t2})
    result = mr.cluster(volume, mask=mask, align=True)
    assert result.volume.motions["T2"].moved
    brain_mask = np.asarray(result.labels) > 0
    assert not brain_mask[~head.brain].any()
    assert brain_mask.sum() > 0.99 * head.brain.sum()
