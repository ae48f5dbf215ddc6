from dataclasses import replace

import dask.array as da
import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.engine import tiles
from napari_mrclust.model import segmentation


def compute_min_dice(labels, truth):
    """Return the lowest Dice of the three tissues, outside any lesion."""
    labels = np.where(truth == 4, 0, np.asarray(labels))
    pairs = [(labels == k, truth == k) for k in (1, 2, 3)]
    return min(2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs)


@pytest.fixture(scope="module")
def patient():
    names = ("PD", "T1", "T2", "FLAIR", "T1ce")
    phantom = mr.make_phantom((72, 88, 72), lesion=True, bias=0.2, channels=names)
    channels = {k: np.asarray(v) for k, v in phantom.volume.channels.items()}
    volume = replace(phantom.volume, channels=channels)
    return volume, np.asarray(phantom.brain), np.asarray(phantom.labels)


@pytest.fixture(scope="module")
def result(head):
    return mr.segment_tissues(head.volume)


@pytest.mark.parametrize(
    "names", ["PD T1 T2", "FLAIR T1ce T2 T1", "T2 FLAIR", "T1", "T1ce", "T2", "PD"]
)
def test_tissue_labels_tolerate_bias_and_tumour(patient, names):
    volume, brain, truth = patient
    result = mr.segment_tissues(volume.select(*names.split()), brain)
    assert compute_min_dice(result.labels, truth) > (0.9 if "T1" in names else 0.7)
    assert result.has_structures


def test_a_whole_head_gives_named_classes(result, head):
    assert compute_min_dice(result.labels, head.truth) > 0.85
    assert list(result.classes["name"]) == ["CSF", "Grey matter", "White matter"]
    assert "The atlas showed" in " ".join(result.trace)
    assert "no medical device" in result.notes[-1]
    labels, fractions = np.asarray(result.labels), np.asarray(result.fractions)
    assert np.allclose(fractions.sum(axis=0), labels > 0)
    assert all((fractions[k][labels == k + 1] >= 0.5).all() for k in range(3))


def test_noise_sets_the_smoothing_of_a_single_slice():
    smoothings = []
    for noise in (0, 0.02, 0.08):
        phantom = mr.make_phantom((1, 176, 144), noise=noise, skull=False)
        result = mr.segment_tissues(phantom.volume)
        assert compute_min_dice(result.labels, np.asarray(phantom.labels)) > 0.9
        smoothings.append(result.model.context.smoothing)
    assert smoothings[0] < smoothings[1] < smoothings[2] / 2


def test_tissue_result_reloads_and_applies(result, head, tmp_path):
    result.save(tmp_path / "out")
    reopened = mr.load_result(tmp_path / "out", head.volume)
    assert reopened.trace == result.trace
    assert np.array_equal(reopened.fractions, result.fractions)
    assert np.array_equal(mr.apply(tmp_path / "out", head.volume).labels, result.labels)
    other = mr.make_phantom((50, 60, 50), seed=1, bias=0.1)
    assert (
        compute_min_dice(
            mr.apply(result, other.volume).labels, np.asarray(other.labels)
        )
        > 0.85
    )


def test_tissue_maps_are_independent_of_chunking(result, head, monkeypatch):
    labels, fractions = np.asarray(result.labels), np.asarray(result.fractions)
    monkeypatch.setattr(tiles, "TILE_VALUES", 30_000)
    monkeypatch.setattr(segmentation, "_BOX_VALUES", 1)
    chunks = {
        k: da.from_array(v, (17, 23, 19)) for k, v in head.volume.channels.items()
    }
    again = mr.segment_tissues(replace(head.volume, channels=chunks))
    assert np.array_equal(again.labels, labels)
    assert np.array_equal(result.fractions, fractions)
    assert np.array_equal(result.labels[:, :, 11], labels[:, :, 11])


def test_z_scored_input_with_nans_is_segmented(head):
    channels = {k: (v - v.mean()) / v.std() for k, v in head.volume.channels.items()}
    channels["T2"][20, 20:25, 20] = np.nan
    result = mr.segment_tissues(replace(head.volume, channels=channels), head.brain)
    assert compute_min_dice(result.labels, head.truth) > 0.85


def test_a_tiny_mask_is_labelled(head):
    mask = np.zeros_like(head.brain)
    mask[20, 18:26, 12:20] = True
    assert mr.segment_tissues(head.volume, mask).classes["voxels"].sum() == 64


def test_binary_image_raises(head):
    with pytest.raises(mr.InputError, match="three tissues"):
        mr.segment_tissues({"t1": 1 + (head.truth == 3)}, head.brain)


def test_the_command_writes_fractions_and_skips_labels(
    mrclust, head_directory, tmp_path
):
    files = [head_directory / f"{name}.nii.gz" for name in ("t1", "truth", "t2")]
    run = mrclust("tissues", *files, "-o", tmp_path / "out")
    assert run.code == 0
    assert "Grey matter" in run.out
    assert "named like labels or a mask: 'truth'" in run.out
    assert len(mr.load(tmp_path / "out" / "fractions.nii.gz").names) == 3
    assert mr.load_result(tmp_path / "out").volume.names == ("t1", "t2")


@pytest.mark.parametrize("gain", [0, 1], ids=["constant", "repeated"])
def test_redundant_channel_does_not_change_labels(head, gain):
    alone = head.volume.select("T1")
    more = {**alone.channels, "more": alone["T1"] * gain + 5 * (1 - gain)}
    actual = mr.segment_tissues(replace(alone, channels=more))
    assert np.array_equal(actual.labels, mr.segment_tissues(alone).labels)


def test_a_blank_flair_is_not_searched_for_lesions(head):
    blank = replace(
        head.volume, channels={**head.volume.channels, "FLAIR": 0 * head.flair}
    )
    actual, expected = (
        mr.segment_tissues(v, pathology=True) for v in (blank, head.volume)
    )
    assert np.array_equal(actual.labels, expected.labels)
