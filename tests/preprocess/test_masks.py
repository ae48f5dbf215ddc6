import numpy as np
import pytest
from helpers import compute_mean_dice, save_nifti
from scipy import ndimage
from skimage import data

import napari_mrclust as mr


def compute_mask(volume, mask="auto"):
    return np.asarray(mr.cluster(volume, mask=mask).labels) > 0


@pytest.mark.parametrize("names", [("PD", "T1", "T2"), ("T1",), ("T2",)])
def test_auto_excludes_noisy_air_and_includes_brain(head, names):
    result = mr.cluster(head.volume.select(*names))
    inside = np.asarray(result.labels) > 0
    assert inside[head.truth == 0].mean() < 0.03
    assert inside[head.brain].mean() > 0.995
    assert "air" in result.notes[0].lower()


def test_auto_includes_dark_csf_in_noisy_t1():
    phantom = mr.make_phantom((60, 72, 60), noise=0.09, channels=("T1",))
    inside, truth = compute_mask(phantom.volume), np.asarray(phantom.labels)
    assert inside[truth == 1].mean() > 0.97
    assert inside[truth == 0].mean() < 0.05


@pytest.mark.parametrize("shift", [0, -3.5])
def test_auto_excludes_exactly_the_padding_of_stripped_scan(head, shift):
    channels = [c * head.brain / 300 + shift for c in head.volume.channels.values()]
    assert np.array_equal(compute_mask(channels), head.brain)


def test_auto_handles_zero_padding_around_noisy_air(head):
    inside = compute_mask([np.pad(c, 8) for c in head.volume.channels.values()])
    assert inside[np.pad(head.truth, 8) == 0].mean() < 0.02
    assert inside[np.pad(head.brain, 8)].mean() > 0.995


def test_auto_keeps_all_where_there_is_no_air(head):
    assert compute_mask(
        [c[18:28, 14:34, 12:28] for c in head.volume.channels.values()]
    ).all()
    assert compute_mask(data.camera()).all()
    assert compute_mask(data.astronaut()).all()


def test_auto_detects_tiny_foreground_in_zero_background():
    image = np.zeros((120, 120, 120), np.int16)
    image[60:63, 60:63, 60:63] = np.arange(1, 28).reshape(3, 3, 3)
    assert np.array_equal(compute_mask(image), image > 0)


def test_head_fills_the_skull(head):
    inside = compute_mask(head.volume, "head")
    assert inside[ndimage.binary_erosion(head.truth > 0, iterations=2)].mean() > 0.995
    assert inside[head.truth == 0].mean() < 0.03


def test_a_mask_may_be_a_file_of_floats_with_nan_outside(head, head_files, tmp_path):
    values = np.where(head.brain, 0.5, np.nan).astype(np.float32)
    path = save_nifti(tmp_path / "m.nii", values.T, head.volume.grid.affine)
    assert np.array_equal(compute_mask(head_files, path), head.brain)


def test_mask_on_another_grid_is_resampled_with_note(head, head_files, tmp_path):
    affine = head.volume.grid.affine.copy()
    affine[2, 3] += 2 * affine[2, 2]
    result = mr.cluster(
        head_files,
        mask=save_nifti(tmp_path / "m.nii", head.brain.T.astype("u1"), affine),
    )
    assert np.array_equal(np.asarray(result.labels)[2:] > 0, head.brain[:-2])
    assert "resampled" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("mask", "message"),
    [("skull", "neither a file nor"), (np.ones((3, 4, 5)), "shaped like the volume")],
)
def test_invalid_mask_raises(head, mask, message):
    with pytest.raises(mr.InputError, match=message):
        mr.cluster(head.volume, mask=mask)


@pytest.mark.parametrize("over", ["volume", "brain", "brain, zero outside"])
def test_z_scored_copies_give_the_same_classes(head, over):
    def z_score(values):
        reference_values = values if over == "volume" else values[head.brain]
        return (
            (values - reference_values.mean())
            / reference_values.std()
            * (head.brain if "zero" in over else 1)
        )

    original = mr.cluster(head.volume, mask=head.brain)
    scored = mr.cluster(
        [z_score(c) for c in head.volume.channels.values()], mask=head.brain
    )
    assert (np.asarray(original.labels) == np.asarray(scored.labels))[
        head.brain
    ].mean() > 0.98
    assert scored.centers.min() < 0 or over == "volume"


def test_shared_scaling_measures_distance_in_input_units(head):
    result = mr.cluster(head.volume, mask=head.brain, scaling="shared")
    values = np.array(list(head.volume.channels.values()))[:, head.brain].T
    nearest = ((values[:, None] - result.centers) ** 2).sum(axis=2).argmin(axis=1)
    assert np.array_equal(np.asarray(result.labels)[head.brain], nearest + 1)


def test_close_classes_with_large_offset_are_separated():
    rng = np.random.default_rng(0)
    truth = rng.integers(1, 4, (40, 50, 50))
    channels = [1000 + 6 * truth + rng.normal(0, 1, truth.shape) for _ in range(3)]
    assert compute_mean_dice(mr.cluster(channels).labels, truth) > 0.999


def test_sixteen_channels_are_clustered():
    rng = np.random.default_rng(0)
    truth = rng.integers(1, 4, (30, 50, 50))
    channels = [
        rng.uniform(40, 200, 4)[truth] + rng.normal(0, 10, truth.shape)
        for _ in range(16)
    ]
    assert compute_mean_dice(mr.cluster(channels).labels, truth) > 0.999
