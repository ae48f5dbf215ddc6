from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage
from skimage.segmentation import slic

import napari_mrclust as mr
from napari_mrclust.preprocess.stages.supervoxels import Supervoxels


@pytest.fixture(scope="module")
def result(head, head_files):
    return mr.cluster(head_files, mask=head.brain, supervoxels=150)


def is_constant_within(labels, numbers):
    labels, numbers = np.asarray(labels), np.asarray(numbers)
    pairs = np.unique(np.c_[np.ravel(numbers), np.ravel(labels)], axis=0)
    return len(pairs) == len(np.unique(numbers))


def test_supervoxels_fill_mask_and_means_match_scipy(head, result):
    numbers = np.asarray(result.supervoxels)
    assert np.array_equal(numbers > 0, head.brain)
    assert 120 <= numbers.max() <= 180
    all_numbers = np.arange(1, numbers.max() + 1)
    means = [
        ndimage.mean(c, numbers, all_numbers) for c in head.volume.channels.values()
    ]
    actual_means = result.segmentation.scan.find_estimate(Supervoxels).means
    assert np.allclose(actual_means, np.transpose(means), rtol=1e-3)


def test_supervoxels_in_small_mask_match_scikit_image(head):
    t1, mask = head.volume["T1"], np.zeros_like(head.brain)
    box = np.s_[12:28, 14:32, 12:28]
    mask[box] = True
    clustered = mr.cluster(t1, mask=mask, supervoxels=30)
    compactness = 0.05 * clustered.model.scaling.scale[0] / np.ptp(t1[box])
    expected = slic(
        t1[box][..., None], 30, compactness, mask=mask[box], min_size_factor=0.25
    )
    assert (np.asarray(clustered.supervoxels)[box] == expected).mean() > 0.99


def test_supervoxels_follow_noisy_shell_in_large_mask():
    radius = np.linalg.norm(np.indices((64, 64, 64)) - 31.5, axis=0)
    shell = (radius > 14) & (radius < 22)
    image = 2 + shell + np.random.default_rng(0).normal(0, 0.4, shell.shape)
    clustered = mr.cluster(
        image, mr.KMeans(n_clusters=2), mask=radius < 30, supervoxels=150
    )
    assert ((np.asarray(clustered.labels) == 2) == shell)[radius < 30].mean() > 0.95


@pytest.mark.parametrize("method", mr.methods())
def test_every_method_gives_a_supervoxel_one_class(head, method):
    clustered = mr.cluster(head.volume, method, mask=head.brain, supervoxels=150)
    assert is_constant_within(clustered.labels, clustered.supervoxels)
    assert is_constant_within(clustered.typicality, clustered.supervoxels)
    assert np.allclose(
        np.asarray(clustered.membership).sum(axis=0), head.brain, atol=1e-4
    )


def test_supervoxels_are_independent_of_chunking(head, result):
    chunked = {
        n: da.from_array(c, (7, 20, 13)) for n, c in head.volume.channels.items()
    }
    other = mr.cluster(
        replace(head.volume, channels=chunked), mask=head.brain, supervoxels=150
    )
    assert np.array_equal(other.supervoxels, result.supervoxels)
    assert np.array_equal(other.labels[:, :, 17], np.asarray(result.labels)[:, :, 17])


def test_supervoxels_round_trip_through_save_script_and_apply(
    head, head_files, result, tmp_path
):
    out = result.save(tmp_path / "out")
    assert np.array_equal(
        mr.load(out / "supervoxels.nii.gz")["supervoxels"], result.supervoxels
    )
    reopened, names = mr.load_result(out), {"mask": head.brain}
    assert np.allclose(reopened.membership, result.membership)
    exec(reopened.script(), names)
    assert np.array_equal(names["result"].labels, result.labels)
    assert np.array_equal(
        mr.apply(out, head_files, mask=head.brain).labels, result.labels
    )
    voxels = mr.apply(out, head_files, mask=head.brain, supervoxels=0)
    assert not is_constant_within(voxels.labels, result.supervoxels)


def test_supervoxels_support_strokes_priors_and_slices(head):
    options = {"mask": head.brain, "supervoxels": 400}
    strokes = np.select([head.truth == 2, head.truth == 3], [7, 9], 0)
    painted = mr.cluster(
        head.volume, mr.KMeans(n_clusters=2), strokes=strokes, **options
    )
    assert list(painted.model.labels) == [7, 9]
    priors = [head.truth == k for k in (1, 2, 3)]
    guided = mr.cluster(
        head.volume, mr.GaussianMixture(n_clusters=3), priors=priors, **options
    )
    assert (np.asarray(guided.labels) == head.truth)[head.brain].mean() > 0.8
    sliced = mr.cluster(head.volume, slices=20, **options)
    assert is_constant_within(sliced.labels, sliced.supervoxels)


@pytest.mark.parametrize("kind", ["one slice", "few voxels", "islands"])
def test_supervoxels_fill_degenerate_masks(head, kind):
    mask = np.zeros_like(head.brain)
    if kind == "one slice":
        mask[20] = head.brain[20]
    elif kind == "few voxels":
        mask[20, 20:24, 18:22] = True
    else:
        mask[10:20, 10:20, 10:20] = mask[35, 40, 30] = mask[2, 44, 3] = True
    clustered = mr.cluster(head.volume, mask=mask, supervoxels=30)
    assert np.array_equal(np.asarray(clustered.supervoxels) > 0, mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"supervoxels": 1}, "from 2 to"),
        ({"supervoxels": 10**6}, "supervoxels .* 2000, not 1000000"),
        ({"supervoxels": 2.5}, "supervoxels .* not 2.5"),
        ({"supervoxels": 50, "block": (1, 2, 2)}, "not both"),
    ],
)
def test_invalid_options_raise(head, options, message):
    with pytest.raises(mr.InputError, match=message):
        mr.cluster(head.volume, **options)


def test_pooled_batch_and_command_support_supervoxels(head_files, mrclust, tmp_path):
    subjects = {"a": head_files, "b": head_files}
    table = mr.batch(subjects, "kmeans", tmp_path / "all", pooled=True, supervoxels=60)
    assert list(table["status"]) == ["done", "done"]
    assert (
        mrclust(
            "run", "fcm", *head_files, "--supervoxels", 60, "-o", tmp_path / "one"
        ).code
        == 0
    )
    for output_directory in (tmp_path / "all" / "b", tmp_path / "one"):
        loaded = mr.load_result(output_directory)
        assert is_constant_within(loaded.labels, loaded.supervoxels)
