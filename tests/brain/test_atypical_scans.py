"""Atypical scans give correct tissue labels, a quality warning or an error."""

from dataclasses import replace

import numpy as np
import pytest

import napari_mrclust as mr


@pytest.fixture(scope="module")
def baseline_labels(head):
    return np.asarray(mr.segment_tissues(head.volume.select("T1")).labels)


def replace_channels(head, **channels):
    return replace(head.volume, channels=channels)


def make_rescaled_volume(head, factor, values=None):
    values = head.volume["T1"] if values is None else values
    spacing = np.multiply(head.volume.spacing, factor)
    return mr.Volume.from_arrays({"T1": values}, spacing)


def measure_agreement(result, baseline_labels):
    labels = np.asarray(result.labels)
    return (labels == baseline_labels)[(labels > 0) | (baseline_labels > 0)].mean()


def test_non_head_input_raises_with_cause(head):
    t1 = head.volume["T1"]
    noise = np.random.default_rng(0).rayleigh(30, t1.shape)
    body = head.truth > 0
    for volume, cause in [
        (replace_channels(head, T1=noise), "another part of the body"),
        (replace_channels(head, T1=noise + 200 * body), "another part of the body"),
        (make_rescaled_volume(head, 1, t1[:6]), "too little of the brain"),
        (make_rescaled_volume(head, 1, t1[20:21]), "one slice"),
        (make_rescaled_volume(head, 10), "voxel size"),
        (make_rescaled_volume(head, 10, t1 * head.brain), "voxel size"),
        (make_rescaled_volume(head, 0.1), "an animal"),
        (make_rescaled_volume(head, 0.1, t1 * body), "an animal"),
    ]:
        with pytest.raises(mr.InputError, match=f"No human brain.*{cause}.*a mask"):
            mr.segment_tissues(volume)


@pytest.mark.parametrize("has_mask", [False, True])
def test_animal_brain_falls_back_to_intensities_with_warning(head, has_mask):
    volume = make_rescaled_volume(
        head, 0.1, head.volume["T1"] * (head.brain | has_mask)
    )
    result = mr.segment_tissues(volume, head.brain if has_mask else None)
    assert measure_agreement(result, head.truth * head.brain) > 0.85
    assert "only intensities" in result.notes[0]
    assert result.quality.doubtful
    assert not result.has_structures
    with pytest.raises(mr.InputError, match="No human brain"):
        mr.segment_tissues(volume, head.brain, atlas=True)
    with pytest.raises(mr.InputError, match="give the contrasts"):
        mr.segment_tissues(replace(volume, channels={"a": volume["T1"]}), head.brain)


def test_an_offset_and_negative_voxels_change_little(head, baseline_labels):
    t1 = head.volume["T1"].astype(np.float32)
    specks = np.random.default_rng(0).random(t1.shape) < 0.01
    for values in (t1 + 100, np.where(specks, -t1, t1)):
        assert (
            measure_agreement(
                mr.segment_tissues(replace_channels(head, T1=values)), baseline_labels
            )
            > 0.93
        )


def test_contrasts_are_detected_from_voxels(head):
    arrays = [*head.volume.channels.values(), head.flair]
    volume = replace_channels(head, **{f"scan{i}": a for i, a in enumerate(arrays, 1)})
    result = mr.segment_tissues(volume)
    assert result.trace[0] == (
        "Contrasts: pd is 'scan1', t1 is 'scan2', t2 is 'scan3', flair is 'scan4'."
    )
    assert not result.quality.doubtful


def test_misnamed_contrast_warns_in_fit_and_raises_in_apply(head):
    wrong = replace_channels(head, t1=head.volume["T2"])
    result = mr.segment_tissues(wrong)
    assert measure_agreement(result, head.truth * head.brain) > 0.8
    assert "'t1' looks like T2, not T1" in result.notes[0]
    with pytest.raises(mr.InputError, match="looks like T2"):
        mr.apply(mr.segment_tissues(head.volume.select("T1")), wrong)


def test_partial_channel_is_excluded(head, baseline_labels):
    t2 = head.volume["T2"].copy()
    t2[:20] = 0
    result = mr.segment_tissues(replace_channels(head, T1=head.volume["T1"], T2=t2))
    assert np.array_equal(result.labels, baseline_labels)
    assert "only part of the brain: 'T2'" in " ".join(result.notes)


def test_partial_head_is_labelled_with_coverage_warning(head, baseline_labels):
    result = mr.segment_tissues(make_rescaled_volume(head, 1, head.volume["T1"][14:]))
    assert measure_agreement(result, baseline_labels[14:]) > 0.9
    assert "of the brain is covered" in " ".join(result.quality.concerns)
    expected_coverage = np.count_nonzero(baseline_labels[14:] > 1) / np.count_nonzero(
        baseline_labels > 1
    )
    assert result.quality.scores["coverage"] == pytest.approx(
        expected_coverage, abs=0.06
    )


def test_tissue_volumes_vary_under_one_percent_across_seeds():
    volume = mr.make_phantom((80, 96, 80), channels="T1", bias=0.2).volume
    volume = replace(volume, channels={"T1": np.asarray(volume["T1"])})
    volumes = [mr.segment_tissues(volume, seed=seed).classes.mL for seed in range(3)]
    assert (np.ptp(volumes, axis=0) < 0.01 * np.mean(volumes, axis=0)).all()


def test_atlas_false_uses_intensities_only(head):
    result = mr.segment_tissues(head.volume, head.brain, atlas=False)
    assert "highest in T1/T2" in " ".join(result.trace)
    assert "atlas=False" in result.script()
    with pytest.raises(mr.InputError, match="atlas should be"):
        mr.segment_tissues(head.volume, atlas="mni")


def test_registration_tolerates_bright_noisy_background(head, baseline_labels):
    padding = ((0, 13), (0, 0), (0, 0))
    t1, body = np.pad(head.volume["T1"], padding), np.pad(head.truth > 0, padding)
    noise = np.random.default_rng(0).uniform(0, t1.max(), t1.shape)
    result = mr.segment_tissues(
        make_rescaled_volume(head, 1, np.where(body, t1, noise))
    )
    assert measure_agreement(result, np.pad(baseline_labels, padding)) > 0.9


def test_partial_flair_does_not_change_registration(head):
    t1, flair = head.volume["T1"] * head.brain, head.flair * head.brain
    whole = mr.segment_tissues(
        replace_channels(head, T1=t1, FLAIR=flair), pathology=True
    )
    flair[:20] = 0
    part = mr.segment_tissues(
        replace_channels(head, T1=t1, FLAIR=flair), pathology=True
    )
    expected = np.asarray(whole.labels)[21:]
    assert (np.asarray(part.labels)[21:] == expected)[expected > 0].mean() > 0.93
    assert "of the brain is covered" in " ".join(part.quality.concerns)
