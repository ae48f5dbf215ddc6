"""Alignment, on the phantom moved by scipy and by headers."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import compute_mean_dice, save_nifti
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_mrclust as mr

ZYX = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])


@pytest.fixture(scope="module")
def scan():
    """T1 and T2 at about 2.5 mm, with the true labels."""
    phantom = mr.make_phantom((72, 86, 72))
    channels = {n.lower(): np.asarray(phantom.volume[n]) for n in ("T1", "T2")}
    return mr.Volume(channels, phantom.volume.grid), np.asarray(phantom.labels)


def make_rigid_matrix(grid, shift, degrees):
    center = grid.affine[:3] @ [*(np.array(grid.shape[::-1]) - 1) / 2, 1]
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    matrix[:3, 3] = center + shift - matrix[:3, :3] @ center
    return matrix


def with_moved_t2(volume, matrix):
    affine = volume.grid.affine
    back = np.linalg.solve(matrix @ affine, affine)[ZYX]
    t2 = ndimage.affine_transform(volume["t2"].astype("f4"), back, order=1)
    return replace(volume, channels={"t1": volume["t1"], "t2": t2})


def measure_registration_error(aligned, matrix, inside):
    points = aligned.grid.affine @ np.r_[np.nonzero(inside)[::-1], [inside[inside]]]
    errors = (aligned.motions["t2"].matrix - matrix) @ points
    return np.linalg.norm(errors, axis=0).mean()


@pytest.fixture(scope="module")
def files(scan, tmp_path_factory):
    """The T2's header is 6 mm and 5 degrees off."""
    directory, (volume, _) = tmp_path_factory.mktemp("moved"), scan
    affine, matrix = (
        volume.grid.affine,
        make_rigid_matrix(volume.grid, (0, 6, 0), (3, 0, 4)),
    )
    return [
        save_nifti(directory / "t1.nii.gz", volume["t1"].T, affine),
        save_nifti(directory / "t2.nii.gz", volume["t2"].T, matrix @ affine),
    ]


@pytest.mark.parametrize(("mm", "degrees"), [(2, 0), (0, 3), (10, 10), (25, 20)])
def test_motion_is_recovered_to_a_tenth_of_a_voxel(scan, mm, degrees):
    volume, truth = scan
    directions = np.random.default_rng(mm).normal(size=(2, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    matrix = make_rigid_matrix(volume.grid, mm * directions[0], degrees * directions[1])
    aligned = mr.align(with_moved_t2(volume, matrix))
    assert measure_registration_error(aligned, matrix, np.isin(truth, (2, 3))) < 0.25
    assert aligned.motion["degrees"][1] == pytest.approx(degrees, abs=0.3)
    assert aligned.motion["mm"][1] == pytest.approx(mm, abs=0.3 + 0.2 * degrees)
    assert list(aligned.motion["channel"]) == ["t1", "t2"]


def test_aligned_channels_are_not_resampled(scan):
    aligned = mr.align(scan[0])
    assert aligned["t2"] is scan[0]["t2"]
    assert (aligned.notes, aligned.motion["mm"].max()) == ((), 0)


def test_channel_is_resampled_once_from_native_grid(scan, files):
    volume, truth = scan
    aligned = mr.align(files)
    assert not isinstance(aligned["t2"], np.ndarray)
    gap = np.abs(np.asarray(aligned["t2"]) - volume["t2"])[np.isin(truth, (1, 2, 3))]
    assert gap.mean() < 0.01 * volume["t2"].max()
    assert mr.align(aligned) is aligned
    assert mr.align(aligned.select("t2"))["t2"] is aligned["t2"]


def test_chunks_do_not_change_the_motion(scan):
    import dask.array as da

    moved = with_moved_t2(
        scan[0], make_rigid_matrix(scan[0].grid, (3, 0, 2), (0, 2, 0))
    )
    chunked = {n: da.from_array(a, (7, 30, 19)) for n, a in moved.channels.items()}
    first, second = mr.align(moved), mr.align(replace(moved, channels=chunked))
    assert np.array_equal(first.motions["t2"].matrix, second.motions["t2"].matrix)


def test_one_slice_is_moved_within_its_plane(scan):
    t1, t2 = (scan[0][name][40] for name in ("t1", "t2"))
    aligned = mr.align({"t1": t1, "t2": np.roll(t2, (2, -1), (0, 1))})
    assert np.allclose(aligned.motions["t2"].matrix[:3, 3], (-1, 2, 0), atol=0.3)


def test_zero_padding_is_excluded_but_dark_csf_is_not(scan):
    volume, truth = scan
    t1 = np.where(ndimage.binary_erosion(truth == 1), 0, volume["t1"])
    t2 = volume["t2"] * (np.arange(72) < 44)[:, None, None]
    partial = replace(volume, channels={"t1": t1, "t2": t2})
    result = mr.cluster(partial, mask=truth > 0, align=True)
    labels = np.asarray(result.labels)
    assert not labels[44:].any()
    assert labels[:44][np.isin(truth[:44], (1, 2, 3))].all()
    assert "'t2' is blank" in result.notes[0]


def make_folded_ball(seed):
    """A ball of folded tissue: every seed has the same outline, and other folds."""
    noise = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(64,) * 3), 2.5
    )
    radius = np.linalg.norm(np.indices(noise.shape) - 31.5, axis=0)
    return np.tanh(noise / noise.std()), radius < 30


def test_different_anatomy_with_same_outline_raises():
    (texture, ball), (other_texture, _) = make_folded_ball(0), make_folded_ball(1)
    t1 = (2 + texture) * ball
    assert mr.align({"t1": t1, "t2": (2 - texture) * ball}).motions["t2"].confirmed
    with pytest.raises(mr.InputError, match="'t2' and 't1' cannot be of one head"):
        mr.align({"t1": t1, "t2": (2 - other_texture) * ball})


@pytest.mark.parametrize("kind", ["noise", "constant"])
def test_channel_without_edges_is_unmoved_with_warning(scan, kind):
    volume = scan[0]
    other = np.random.default_rng(0).random(volume.shape) * (kind == "noise") + 1
    volume = replace(volume, channels={**volume.channels, "other": other})
    result = mr.cluster(volume, align=True)
    assert result.volume["other"] is other
    assert result.quality.concerns == result.notes[:1]
    assert "'other' could not be aligned" in result.notes[0]


@pytest.mark.parametrize("first", [False, True], ids=["option", "mr.align"])
def test_the_motion_is_saved_and_scripted(files, tmp_path, first):
    result = mr.cluster(mr.align(files) if first else files, align=not first)
    reopened = mr.load_result(result.save(tmp_path / "out"))
    assert reopened.volume.motion.equals(result.volume.motion)
    assert reopened.quality.scores["motion mm"] == pytest.approx(6, abs=0.7)
    assert np.allclose(reopened.membership, result.membership, atol=1e-5)
    names = {}
    exec(reopened.script(), names)
    assert np.array_equal(names["result"].labels, result.labels)


def test_segment_tissues_aligns_by_default(scan, files):
    truth = scan[1]
    dice = [
        compute_mean_dice(
            mr.segment_tissues(files, np.isin(truth, (1, 2, 3)), **o).labels, truth
        )
        for o in ({}, {"align": False})
    ]
    assert dice[0] > dice[1] + 0.03


def test_apply_aligns_as_the_fit_did(scan, files):
    fitted = mr.cluster(scan[0], align=True)
    assert mr.apply(fitted, files).volume.motions["t2"].moved
    assert mr.apply(mr.cluster(mr.align(scan[0])), files).volume.motions["t2"].moved
    assert not mr.apply(fitted, files, align=False).volume.motions
    assert mr.apply(mr.cluster(scan[0]), files).volume.motions["t2"].moved
    assert not mr.apply(mr.cluster(scan[0], align=False), files).volume.motions


def test_the_command_and_batch_align(files, mrclust, tmp_path):
    done = mrclust("run", "kmeans", *files, "--align", "-o", tmp_path / "one")
    assert "Moved onto 't1': 't2' by" in done.out
    mr.batch(
        {"a": files}, "kmeans", tmp_path / "all", pooled=True, align=True, sweep=()
    )
    assert mr.load_result(tmp_path / "all" / "a").volume.motions["t2"].moved


def test_a_moved_result_opens_without_its_images_and_with_them(scan, tmp_path):
    moved = with_moved_t2(
        scan[0], make_rigid_matrix(scan[0].grid, (0, 5, 0), (0, 0, 0))
    )
    result = mr.cluster(moved, align=True)
    out = result.save(tmp_path / "out")
    assert mr.load_result(out).volume.motion.equals(result.volume.motion)
    for volume in (moved, result.volume):
        assert np.allclose(mr.load_result(out, volume).residual, result.residual)
