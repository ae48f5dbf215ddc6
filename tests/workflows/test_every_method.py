"""The contract that each method meets. A new method joins by existing."""

from dataclasses import fields, replace

import dask
import dask.array as da
import numpy as np
import pytest

import napari_mrclust as mr
from napari_mrclust.core.parameters import parameters
from napari_mrclust.engine import tiles
from napari_mrclust.model import segmentation


@pytest.fixture(scope="module", params=mr.methods())
def method(request):
    return mr.methods()[request.param]()


@pytest.fixture(scope="module")
def result(method, head):
    return mr.cluster(head.volume, method, mask=head.brain)


def compute_labels(method, head, mask=None, **channels):
    volume = replace(head.volume, channels={**head.volume.channels, **channels})
    mask = head.brain if mask is None else mask
    return np.asarray(mr.cluster(volume, method, mask=mask).labels)


def test_every_parameter_is_declared(method):
    declared = parameters(type(method))
    assert [p.name for p in declared] == [f.name for f in fields(method)]
    assert all(p.help.text and p.type in (int, float, bool, str) for p in declared)
    assert method.title
    assert getattr(mr, type(method).__name__) is type(method)


def test_maps_agree_with_each_other(result, head):
    labels, n = np.asarray(result.labels), len(result.centers)
    assert isinstance(result.labels, da.Array)
    assert labels.dtype.kind == "u"
    assert np.array_equal(labels > 0, head.brain)
    assert list(result.classes["label"]) == list(range(1, n + 1))
    assert list(result.classes["voxels"]) == list(
        np.bincount(labels.ravel(), minlength=n + 1)[1:]
    )
    assert (np.diff(result.centers[:, 0]) >= 0).all()
    rows = labels[head.brain] - 1
    quantized = np.asarray(result.quantized)
    assert np.allclose(quantized[:, head.brain], result.centers[rows].T)
    assert np.allclose(np.asarray(result.membership).sum(axis=0), head.brain, atol=1e-5)
    every = np.asarray(result.typicalities)[:, head.brain]
    assert 0 <= every.min() < every.max() <= 1
    own_class = np.asarray(result.typicality)[head.brain]
    assert np.allclose(own_class, every[rows, np.arange(len(rows))], atol=1e-5)


def test_anomalies_are_rare_and_lie_in_the_mask(result, head):
    actual = np.asarray(result.anomaly)
    assert 0 <= actual.min() < actual.max() < 1
    assert not actual[~head.brain].any()
    assert np.median(actual[head.brain]) < 0.25


def test_labels_are_independent_of_chunks_and_threads(
    method, result, head, monkeypatch
):
    expected = np.asarray(result.labels)
    monkeypatch.setattr(tiles, "TILE_VALUES", 30_000)
    monkeypatch.setattr(segmentation, "_BOX_VALUES", 1)
    chunked = {
        k: da.from_array(v, (17, 23, 19)) for k, v in head.volume.channels.items()
    }
    with dask.config.set(num_workers=5):
        assert np.array_equal(compute_labels(method, head, **chunked), expected)
    assert np.array_equal(result.labels[:, 20], expected[:, 20])
    assert np.array_equal(result.labels[:, :, 11], expected[:, :, 11])


def test_a_saved_model_gives_the_same_labels(method, result, head, tmp_path):
    result.save(tmp_path / "out")
    model = mr.load_model(tmp_path / "out" / "model.json")
    assert model.method == method
    again = mr.apply(model, head.volume, mask=head.brain)
    assert np.array_equal(again.labels, result.labels)
    reopened = mr.load_result(tmp_path / "out", head.volume)
    assert np.array_equal(reopened.membership, result.membership)


def test_labels_are_independent_of_intensity_units(method, result, head):
    scaled = {
        k: v * gain
        for (k, v), gain in zip(
            head.volume.channels.items(), (4.0, 2.0**-10, 64.0), strict=True
        )
    }
    assert np.array_equal(compute_labels(method, head, **scaled), result.labels)


def test_constant_and_repeated_channels_change_nothing(method, result, head):
    extra = {"flat": np.full(head.volume.shape, 7), "again": head.volume["T1"]}
    assert np.array_equal(compute_labels(method, head, **extra), result.labels)


def test_non_finite_voxels_are_left_out(method, head):
    t2, mask = head.volume["T2"].astype(np.float32), head.brain.copy()
    spots = tuple(np.argwhere(mask)[[100, 5000]].T)
    t2[spots], mask[spots] = (np.nan, np.inf), False
    assert np.array_equal(
        compute_labels(method, head, T2=t2), compute_labels(method, head, mask)
    )


def test_a_few_extreme_voxels_take_no_class(method, head):
    t1 = head.volume["T1"].astype(np.float32)
    t1[tuple(np.argwhere(head.brain)[::5000].T)] = 1e30
    volume = replace(head.volume, channels={**head.volume.channels, "T1": t1})
    result = mr.cluster(volume, method, mask=head.brain)
    assert result.centers.max() < 2000
    assert np.isfinite(result.membership).all()
    assert np.isfinite(result.typicality).all()


def test_a_tiny_mask_in_a_large_volume_is_fitted(method):
    image = np.zeros((90, 100, 100), np.float32)
    levels = np.repeat([100, 300, 600], [16, 17, 17]) + np.random.default_rng(0).normal(
        0, 3, 50
    )
    image[40, 50:55, 20:30] = levels.reshape(5, 10)
    result = mr.cluster(image, method, mask=image > 0)
    assert result.classes["voxels"].sum() == 50
    table = result.fidelity().per_slice
    assert list(table["mse"].dropna().index) == [40]
    assert table["mse"].mean() == pytest.approx(result.fidelity().mse)


@pytest.mark.parametrize(("mask", "count"), [(np.zeros((4, 5, 6)), 0), ("auto", 1)])
def test_degenerate_input_raises_input_error(method, mask, count):
    with pytest.raises(mr.InputError, match=f"{count} distinct value"):
        mr.cluster(np.ones((4, 5, 6)), method, mask=mask)


def test_two_values_give_two_classes_or_input_error(method):
    image = np.zeros((8, 20, 20))
    image[2:6, 5:15, 5:15] = 9
    if hasattr(method, "n_clusters"):
        with pytest.raises(mr.InputError, match="only 2 distinct values"):
            mr.cluster(image, method)
    else:
        assert np.array_equal(mr.cluster(image, method).labels, 1 + (image > 0))


@pytest.mark.parametrize(
    "options",
    [
        {"block": (1, 2, 2)},
        {"block": (3, 3, 3)},
        {"smoothing": 1, "bias_correction": True},
        {"slices": 22},
    ],
    ids=str,
)
def test_options_lose_no_voxel_and_leave_no_seam(method, head, options):
    result = mr.cluster(head.volume, method, mask=head.brain, **options)
    labels = np.asarray(result.labels)
    assert np.array_equal(labels > 0, head.brain)
    assert len(result.centers) >= 2
    assert np.array_equal(result.labels[7:21, 13:30, 19], labels[7:21, 13:30, 19])


@pytest.fixture(scope="module")
def tissues():
    """Three well-separated tissues in two channels: 1% of a volume of zeros."""
    truth = np.zeros((60, 100, 100), np.uint8)
    truth[20:35, 40:60, 40:60] = np.repeat([1, 2, 3], [4, 6, 5])[:, None, None]
    means = np.array([[0, 1000, 2200, 3600], [0, 3500, 1200, 2300]])[:, truth]
    noise = np.random.default_rng(0).normal(0, 20, means.shape)
    return np.round(means + noise * (truth > 0)).astype(np.float32), truth


@pytest.mark.parametrize("seed", range(3))
def test_separable_tissue_labels_are_independent_of_seed(method, tissues, seed):
    image, truth = tissues
    result = mr.cluster(image, method, seed=seed)
    labels = np.asarray(result.labels)
    assert np.array_equal(labels > 0, truth > 0)
    assert np.mean(labels[truth > 0] == truth[truth > 0]) > 0.98
    assert list(result.fidelity().per_slice["mse"].dropna().index) == [*range(20, 35)]


def test_a_big_endian_12_bit_copy_gives_the_same_classes(method, tissues):
    image, _ = tissues
    copy, original = (mr.cluster(x, method) for x in (image.astype(">u2"), image))
    assert np.array_equal(copy.labels, original.labels)
    assert np.allclose(copy.centers, original.centers)


def test_a_z_scored_copy_of_clear_tissues_gives_the_same_classes(method, tissues):
    image, truth = tissues
    scored = [(v - v[truth > 0].mean()) / v[truth > 0].std() for v in image]
    assert np.array_equal(mr.cluster(scored, method, mask=truth > 0).labels, truth)


def test_a_z_scored_head_gives_the_same_classes(method, result, head):
    if len(result.centers) > 40:
        pytest.skip("classes that cut through noise move with any change of scale")
    scored = {
        name: (v - v[head.brain].mean()) / v[head.brain].std()
        for name, v in head.volume.channels.items()
    }
    same = compute_labels(method, head, **scored) == np.asarray(result.labels)
    assert same[head.brain].mean() >= 0.98
