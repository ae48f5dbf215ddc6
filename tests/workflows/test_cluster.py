import threading
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from helpers import compute_mean_dice
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import napari_mrclust as mr


@pytest.fixture(scope="module")
def fitted(head):
    return mr.cluster(head.volume, "fcm", mask=head.brain)


def with_channels(volume, **channels):
    return replace(volume, channels=channels)


def test_tissue_labels_are_independent_of_seed(head, fitted):
    assert compute_mean_dice(fitted.labels, head.truth) > 0.93
    for seed in range(1, 4):
        other = mr.cluster(head.volume, "fcm", mask=head.brain, seed=seed)
        assert (np.asarray(other.labels) == np.asarray(fitted.labels)).mean() > 0.999


def test_fit_reads_each_chunk_once_and_maps_are_lazy():
    reads = []

    def chunk(block, block_id=None):
        reads.append(block_id)
        return np.random.default_rng(block_id[0]).random(block.shape)

    array = da.zeros((96, 128, 128), chunks=(8, -1, -1)).map_blocks(
        chunk, meta=np.empty((0, 0, 0))
    )
    result = mr.cluster(array, mask="none")
    assert len(reads) == len(set(reads)) == 12
    reads.clear()
    maps = result.labels, result.quantized, result.membership, result.typicality
    assert not reads
    maps[3][50].compute()
    assert reads == [(6, 0, 0)]


@given(
    npst.array_shapes(min_dims=3, max_dims=3, min_side=3, max_side=14),
    st.sampled_from(["u1", "<i2", ">i2", "u4", "i8", "f2", "f4", ">f8"]),
    st.sampled_from("CF"),
    st.integers(2, 9),
    st.integers(0, 1000),
)
def test_labels_are_independent_of_dtype_order_and_chunks(
    shape, dtype, order, chunk, seed
):
    rng = np.random.default_rng(seed)
    values, mask = rng.integers(0, 250, (2, *shape)), rng.random(shape) < 0.8
    expected = np.asarray(mr.cluster(values.astype("f4"), mask=mask).labels)
    stored = values.astype(dtype, order=order)
    stored.flags.writeable = False
    assert np.array_equal(expected > 0, mask)
    assert np.array_equal(mr.cluster(stored, mask=mask).labels, expected)
    assert np.array_equal(
        mr.cluster(da.from_array(stored, chunk), mask=da.from_array(mask, 5)).labels,
        expected,
    )


def test_fitting_on_slices_learns_from_them_alone():
    image = (
        np.random.default_rng(0).normal(0, 1, (6, 20, 20))
        + 100 * np.arange(1, 7)[:, None, None]
    )
    result = mr.cluster(image, mr.KMeans(n_clusters=2), mask="none", slices=range(1, 3))
    assert result.centers[:, 0] == pytest.approx([200, 300], abs=0.5)
    assert np.asarray(result.labels).min() == 1
    transposed = mr.cluster(
        image.T, mr.KMeans(n_clusters=2), mask="none", slices=(1, 3), axis=2
    )
    assert transposed.centers == pytest.approx(result.centers)


def test_prototypes_start_the_fit_and_number_its_classes(head):
    strokes = np.zeros_like(head.truth)
    strokes[22] = np.choose(head.truth[22], [0, 7, 0, 200, 0, 0, 0])
    result = mr.cluster(head.volume, "fcm", mask=head.brain, strokes=strokes)
    labels = np.asarray(result.labels)
    assert list(result.classes["label"]) == [1, 7, 200]
    assert [np.bincount(labels[head.truth == t]).argmax() for t in (1, 2, 3)] == [
        7,
        1,
        200,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "means"}, "not a method"),
        ({"scaling": "z"}, "scaling should be"),
        ({"seed": -1}, "seed should be"),
        ({"block": (1, 0, 2)}, "block should be"),
        ({"block": (5, 5, 5)}, "at most 64"),
        ({"smoothing": -1}, "smoothing should be"),
        ({"slices": 40}, "within 0 to 39"),
        ({"slices": 39, "mask": "brain"}, "no voxel inside"),
        ({"priors": [0, 1]}, "takes no prior"),
        ({"strokes": np.zeros((40, 48, 40))}, "is painted"),
        ({"strokes": np.full((40, 48, 40), 0.5)}, "whole numbers"),
    ],
)
def test_invalid_options_raise_input_error(head, options, message):
    with pytest.raises(mr.InputError, match=message):
        mr.cluster(head.volume, **options)


def test_progress_is_reported_and_cancel_stops_the_work(head):
    stages, cancel = [], threading.Event()

    def progress(stage, done, total):
        stages.append(stage)
        if stage == "Fitting":
            cancel.set()

    with pytest.raises(mr.Cancelled), mr.watch(progress, cancel):
        mr.cluster(head.volume)
    assert stages[0] == "Sampling"
    assert stages.count("Fitting") == 1


def test_apply_matches_names_and_adapts_to_scale(head, fitted):
    v = head.volume
    other = with_channels(
        v,
        **{
            "sub-2_T2w": v["T2"] * 0.1,
            "extra": head.flair,
            "pd": v["PD"] * 7.0,
            "t1": v["T1"],
        },
    )
    applied = mr.apply(fitted.model, other, mask=head.brain)
    assert (np.asarray(applied.labels) == np.asarray(fitted.labels)).mean() > 0.9999
    assert applied.centers == pytest.approx(fitted.centers * [7, 1, 0.1], rel=1e-4)
    assert mr.apply(
        fitted, other, mask=head.brain, adapt=False
    ).centers == pytest.approx(fitted.centers)


def test_apply_is_robust_to_bright_tumour(head, fitted):
    t2 = head.volume["T2"].astype(float)
    t2[20:28, 20:28, 22:30] = 2 * t2.max()
    applied = mr.apply(
        fitted,
        with_channels(head.volume, **{**head.volume.channels, "T2": t2}),
        mask=head.brain,
    )
    assert applied.centers == pytest.approx(fitted.centers, rel=0.02)


@pytest.mark.parametrize("stripped", [False, True])
def test_apply_without_fitted_mask_gives_similar_brain_labels(head, fitted, stripped):
    channels = {
        k: 3.0 * c * (head.brain if stripped else 1)
        for k, c in head.volume.channels.items()
    }
    applied = np.asarray(
        mr.apply(fitted, with_channels(head.volume, **channels)).labels
    )
    assert (applied == np.asarray(fitted.labels))[head.brain].mean() > 0.995


def test_apply_names_a_missing_channel(head, fitted):
    with pytest.raises(mr.InputError, match="'T1' is missing from 'PD', 'T1ce', 'T2'"):
        mr.apply(
            fitted,
            with_channels(head.volume, PD=head.flair, T1ce=head.flair, T2=head.flair),
        )


def test_subsegments_follow_the_thresholds(fitted):
    labels, typicality = (
        np.asarray(fitted.labels).astype(int),
        np.asarray(fitted.typicality),
    )
    level = (typicality < 0.3).astype(int) + (typicality < 0.1)
    expected = np.where(labels > 0, 3 * (labels - 1) + 1 + level, 0)
    assert np.array_equal(fitted.subsegment(0.1, 0.3).subsegments, expected)
    assert expected.max() > 7
