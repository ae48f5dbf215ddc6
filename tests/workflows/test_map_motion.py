"""Motion is detected by default, and maps move with the channel that they lie on."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

import napari_mrclust as mr


def compute_dice(first, second):
    first, second = np.asarray(first) > 0, np.asarray(second) > 0
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return a directory of scans and masks, and the mask on the T1's anatomy.

    Names that start with "header" are displaced by their affine, and so have another
    grid. Those with "voxels" are displaced on the T1's grid.
    """
    directory = tmp_path_factory.mktemp("motion")
    phantom = mr.make_phantom((72, 86, 72))
    affine, labels = phantom.volume.grid.affine, np.asarray(phantom.labels)
    white_matter = (labels == 3).astype("u1")
    displaced = affine.copy()
    displaced[1, 3] += 7.7

    def save_image(name, array, affine):
        nib.save(nib.Nifti1Image(array.T, affine), directory / f"{name}.nii")

    arrays = {n.lower(): np.asarray(phantom.volume[n]) for n in ("T1", "T2")}
    for name, array in {**arrays, "mask": white_matter}.items():
        save_image(name, array, affine)
        save_image(f"header_{name}", array, displaced)
        save_image(f"voxels_{name}", np.roll(array, 3, axis=1), affine)
    cropped = displaced @ nib.affines.from_matvec(np.eye(3), (2, 3, 4))
    save_image("cropped_mask", white_matter[4:, 3:, 2:], cropped)
    subvoxel = ndimage.shift(arrays["t2"].astype("f4"), (0, 0.5, 0), order=1)
    save_image("subvoxel_t2", subvoxel, affine)
    noise = np.random.default_rng(0).random(labels.shape, "f4")
    save_image("header_noise", noise, displaced)
    return directory, white_matter


def get_paths(study, *names):
    return [study[0] / f"{name}.nii" for name in names]


@pytest.mark.parametrize(
    ("channels", "mask_name"),
    [
        (("t1", "header_t2"), "header_mask"),
        (("t1", "header_t2"), "cropped_mask"),
        (("t1", "header_t2"), "mask"),
        (("t1", "voxels_t2"), "voxels_mask"),
        (("t1", "voxels_t2"), "mask"),
    ],
)
def test_mask_moves_with_its_channel(study, channels, mask_name):
    (mask,) = get_paths(study, mask_name)
    result = mr.cluster(get_paths(study, *channels), mask=mask, align=True)
    assert compute_dice(result.labels, study[1]) > 0.98


def test_mask_without_anatomical_edges_stays_with_first_channel(study):
    box = np.zeros(study[1].shape, "u1")
    box[30:44, 30:50, 20:40] = 1
    result = mr.cluster(get_paths(study, "t1", "voxels_t2"), mask=box, align=True)
    assert compute_dice(result.labels, box) == 1


def test_mask_moves_when_its_channel_defines_the_grid(study):
    volume = mr.load(get_paths(study, "t1", "header_t2"), grid="header_t2")
    result = mr.cluster(volume, mask=get_paths(study, "header_mask")[0])
    assert compute_dice(result.labels, np.roll(study[1], -3, axis=1)) > 0.95


@pytest.mark.parametrize("has_sources", [True, False])
def test_measured_image_moves_after_reopening(study, tmp_path, has_sources):
    copies = [path.copy_into(tmp_path) for path in get_paths(study, "t1", "header_t2")]
    result = mr.cluster(copies, mask=study[1])
    result.save(tmp_path / "out")
    if not has_sources:
        copies[1].unlink()
    image = get_paths(study, "header_t1")[0]
    table = mr.load_result(tmp_path / "out").measure(image)
    expected = result.measure()["mean t1"]
    np.testing.assert_allclose(table["mean header_t1"], expected, rtol=0.02)


def test_reference_labels_move_with_their_channel(study):
    channels = get_paths(study, "t1", "header_t2")
    scores = [
        mr.compare(channels, ["kmeans"], reference=path).overlaps.popitem()[1].mean_dice
        for path in get_paths(study, "header_mask", "mask")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)


@pytest.mark.parametrize(
    ("channel", "align", "expected_mm"),
    [
        ("header_t2", "auto", 7.7),
        ("header_t2", False, 0),
        ("header_noise", "auto", 0),
        ("voxels_t2", "auto", 0),
        ("voxels_t2", "detect", 7.5),
        ("subvoxel_t2", "detect", 0),
    ],
)
def test_only_confirmed_motion_over_a_voxel_is_corrected(
    study, channel, align, expected_mm
):
    volume = mr.load(get_paths(study, "t1", channel))
    result = mr.cluster(volume, align=align)
    assert result.volume.motion["mm"][1] == pytest.approx(expected_mm, abs=0.6)
    assert (result.volume[channel] is volume[channel]) == (expected_mm == 0)
    namespace = {}
    exec(result.script(), namespace)
    assert np.array_equal(namespace["result"].labels, result.labels)


def test_noisy_channel_moves_with_the_other_channel_of_its_grid(study):
    result = mr.cluster(get_paths(study, "t1", "header_t2", "header_noise"))
    _, t2_mm, noise_mm = result.volume.motion["mm"]
    assert noise_mm == t2_mm > 7


@pytest.mark.parametrize("align", ["auto", False])
def test_apply_detects_motion_unless_the_fit_disabled_it(study, align):
    model = mr.cluster(get_paths(study, "t1", "t2"), align=align).model
    moved = get_paths(study, "t1", "header_t2")
    assert mr.apply(model, moved).volume.motion["mm"].any() == bool(align)
    assert not mr.apply(model, moved, align=False).volume.motion["mm"].any()


@pytest.mark.parametrize("pooled", [False, True])
def test_batch_aligns_channels_on_a_shared_grid(study, tmp_path, pooled):
    t1, t2, moved_t2, mask = get_paths(study, "t1", "t2", "voxels_t2", "mask")
    subject_list = tmp_path / "subjects.csv"
    t1_copy = tmp_path / "copy.nii"
    image = nib.load(t1)
    nib.save(nib.Nifti1Image(image.get_fdata() * 1.01, image.affine), t1_copy)
    subject_list.write_text(
        f"subject,t1,t2\nstill,{t1},{t2}\nmoved,{t1_copy},{moved_t2}\n"
    )
    output = tmp_path / "out"
    mr.batch(subject_list, "kmeans", output, mask=mask, pooled=pooled)
    still, moved = (mr.load_result(output / name) for name in ("still", "moved"))
    assert not still.volume.motions
    is_equal = np.asarray(still.labels) == np.asarray(moved.labels)
    assert is_equal[study[1] > 0].mean() > 0.95
