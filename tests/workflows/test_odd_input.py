"""Unusual but valid input works; invalid input raises a one-line error."""

import os
import sys

import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti

import napari_mrclust as mr


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 2, 2), (1, 3, 3)])
@pytest.mark.parametrize("seed", range(4))
def test_a_tiny_image_loses_no_voxel_as_background(shape, seed):
    image = 1 + np.random.default_rng(seed).random(shape)
    assert np.asarray(mr.cluster(image).labels).all()


def test_noise_free_image_error_suggests_mask_none():
    image = np.pad(np.pad(np.full((4, 4, 4), 2), 2, constant_values=1), 4)
    with pytest.raises(mr.InputError, match=r"only 2 distinct.*mask 'none'"):
        mr.cluster(image)
    assert np.array_equal(mr.cluster(image, mask="none").labels, image + 1)


def test_boolean_and_negative_images_are_clustered(head):
    two = mr.cluster(head.brain, mr.KMeans(n_clusters=2))
    assert np.array_equal(two.labels, head.brain + 1)
    t1 = head.volume["T1"].astype(np.float32)
    original, negated = (
        np.asarray(mr.cluster(x, mask=head.brain).labels)[head.brain] for x in (t1, -t1)
    )
    assert np.mean(negated == 4 - original) > 0.98


@pytest.mark.parametrize("has_mask", [False, True])
def test_all_nan_channel_is_named_in_error(head, has_mask):
    channels = {"T1": head.volume["T1"], "ADC": np.full(head.volume.shape, np.nan)}
    with pytest.raises(mr.InputError, match="'ADC' has no finite voxels"):
        mr.cluster(channels, mask=head.brain if has_mask else "auto")


@pytest.mark.parametrize("gain", [1e200, 1e-200])
def test_values_past_single_precision_are_refused(head, gain):
    with pytest.raises(mr.InputError, match="rescale"):
        mr.cluster(head.volume["T1"].astype(float) * gain, mask=head.brain)


@pytest.mark.parametrize(
    "options",
    [{"block": 2}, {"slices": (9,)}, {"slices": [3, 4, 5]}, {"slices": "9"}],
    ids=str,
)
def test_options_of_the_wrong_shape_are_named(head, options):
    with pytest.raises(mr.InputError, match=f"^{next(iter(options))} should be"):
        mr.cluster(head.volume, **options)


def test_arguments_of_the_wrong_kind_are_refused(head):
    with pytest.raises(mr.InputError, match="arrays, files or layers, not None"):
        mr.cluster(None)
    with pytest.raises(mr.InputError, match="not a KMeans"):
        mr.apply(mr.KMeans(), head.volume)


def test_bare_arrays_are_matched_to_a_model_by_order(head, head_files):
    arrays = list(head.volume.channels.values())
    for fitted_on, applied_to in ((arrays, head_files), (head_files, arrays)):
        fitted = mr.cluster(fitted_on)
        applied = mr.apply(fitted, applied_to)
        assert np.array_equal(applied.labels, fitted.labels)
        assert any("by order" in note for note in applied.notes)
    with pytest.raises(mr.InputError, match="'pd' is missing"):
        mr.apply(fitted, arrays[:2])


def test_damaged_scores_are_recomputed_from_sources(head, tmp_path):
    result = mr.cluster(head.volume)
    scores = result.save(tmp_path / "out") / "scores.npz"
    scores.write_bytes(scores.read_bytes()[:100])
    reloaded = mr.load_result(scores.parent, head.volume)
    assert reloaded.fidelity().mse == pytest.approx(result.fidelity().mse)
    with pytest.raises(mr.InputError, match=r"scores\.npz"):
        mr.load_result(scores.parent)


def test_labels_with_mismatched_model_are_refused(head, tmp_path, monkeypatch):
    few, many = (
        mr.cluster(head.volume, mr.KMeans(n_clusters=n)).save(
            tmp_path / str(n), format="nii"
        )
        for n in (2, 3)
    )
    (few / "model.json").replace(many / "model.json")
    with pytest.raises(mr.InputError, match="3' is damaged"):
        mr.load_result(many, head.volume)
    monkeypatch.setattr("napari_mrclust.core.memory.MAX_IN_MEMORY_MAP_BYTES", 0)
    with pytest.raises(mr.InputError, match="3' is damaged"):
        mr.load_result(many, head.volume)


@pytest.mark.parametrize("outside", [0, np.nan])
def test_edited_labels_may_be_floats_that_stay_on_disk(head, tmp_path, outside):
    result = mr.cluster(head.volume, mask=head.brain)
    edited = np.array(result.labels)
    edited[20, 22:26, 18:22] = 7
    floats = np.where(edited, edited, outside).astype(np.float32)
    path = save_nifti(tmp_path / "edited.nii", floats.T, head.volume.grid.affine)
    assert np.array_equal(result.with_labels(path).labels, edited)
    with pytest.raises(mr.InputError, match="whole numbers"):
        result.with_labels(np.where(edited == 7, np.inf, edited))


def test_wrong_argument_type_is_named_in_error(head, head_files):
    image = nib.load(head_files[0])
    for volume, mask in ((image, "auto"), (head.volume, image)):
        with pytest.raises(mr.InputError, match="is a Nifti1Image, not an array"):
            mr.cluster(volume, mask=mask)
    with pytest.raises(mr.InputError, match=r"'T1' is a \w+Path, not an array"):
        mr.cluster({"T1": head_files[1]})
    with pytest.raises(mr.InputError, match="load takes paths"):
        mr.cluster([head_files[0], head.flair])
    assert mr.load(head_files, channels="t1").names == ("t1",)


def test_priors_may_be_one_array(head):
    priors = np.array([head.truth == k for k in (1, 2, 3)], np.float32)
    fitted = mr.cluster(head.volume, "gmm", mask=head.brain, priors=priors)
    applied = mr.apply(fitted, head.volume, mask=head.brain, priors=priors)
    assert np.array_equal(applied.labels, fitted.labels)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere names are Unicode")
def test_a_file_named_in_latin_1_is_clustered_and_saved(head, tmp_path):
    path = tmp_path / os.fsdecode("Tête.nii".encode("latin-1"))
    result = mr.cluster(save_nifti(path, head.flair.T))
    directory = result.save(tmp_path / "out", report=True)
    assert mr.load_result(directory).volume.names == result.volume.names


def test_pathology_without_a_useful_contrast_is_refused(head):
    with pytest.raises(mr.InputError, match="need a FLAIR"):
        mr.segment_tissues(head.volume.select("T1"), pathology=True)
