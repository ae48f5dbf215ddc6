from itertools import permutations

import dask.array as da
import numpy as np
import pytest
from helpers import compute_mean_dice, make_table_volume
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score, f1_score
from sklearn.metrics.cluster import contingency_matrix

import napari_mrclust as mr
from napari_mrclust.metrics.overlap import compute_adjusted_rand


def make_result(labels):
    """Return a result with `labels`: consecutive from 1, and 0 outside the mask."""
    labels = np.array(labels)
    method = mr.KMeans(n_clusters=labels.max())
    return mr.cluster(make_table_volume(labels[:, None]), method, mask=labels[None] > 0)


def compute_overlap(labels, reference):
    return mr.overlap(make_result(labels), np.array([reference]))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1))
def test_adjusted_rand_matches_scikit_learn(pairs):
    a, b = np.transpose(pairs)
    expected = adjusted_rand_score(a, b)
    assert compute_adjusted_rand(contingency_matrix(a, b)) == pytest.approx(expected)


def test_adjusted_rand_does_not_overflow():
    assert compute_adjusted_rand(np.array([[3, 1], [1, 3]]) * 10**10) == pytest.approx(
        0.25
    )


@pytest.mark.parametrize("seed", range(5))
def test_matching_maximizes_mean_dice(seed):
    rng = np.random.default_rng(seed)
    labels, truth = rng.integers(1, 5, 300), rng.choice([0, 3, 7, 900], 300)
    best = max(
        np.mean(
            [
                f1_score(truth == t, labels == k)
                for t, k in zip((3, 7, 900), ks, strict=True)
            ]
        )
        for ks in permutations((1, 2, 3, 4), 3)
    )
    overlap = compute_overlap(labels, truth)
    assert overlap.mean_dice == pytest.approx(best)
    assert overlap.ari == pytest.approx(adjusted_rand_score(truth, labels))


def test_reference_can_be_file_array_or_dask_array(head, head_files, head_directory):
    result = mr.cluster(head_files, mask=head_directory / "brain.nii.gz")
    labels = np.asarray(result.labels)
    ari = adjusted_rand_score(head.truth[head.brain], labels[head.brain])
    chunked = da.from_array(head.truth, (7, 20, 11))
    for reference in (head_directory / "truth.nii.gz", head.truth, chunked):
        overlap = mr.overlap(result, reference)
        assert overlap.per_class.reference.tolist() == [1, 2, 3]
        assert overlap.mean_dice == pytest.approx(
            compute_mean_dice(labels, head.truth * head.brain)
        )
        assert overlap.ari == pytest.approx(ari)


def test_voxels_in_reference_background_reduce_dice():
    overlap = compute_overlap(
        [1, 1, 1, 2, 2, 2], [False, False, False, False, True, True]
    )
    assert overlap.per_class.to_numpy().tolist() == [[1, 2, 0.8, 2, 0]]


def test_unmatched_reference_label_scores_zero():
    overlap = compute_overlap([1, 1, 2, 2, 2], [5, 5, 6, 6, 7])
    assert overlap.per_class.matched.tolist() == [1, 2, 0]
    assert overlap.mean_dice == pytest.approx((1 + 0.8 + 0) / 3)


def test_reference_labels_outside_mask_are_not_scored():
    overlap = compute_overlap(
        [1, 1, 0, 2, 2, 2] + [0] * 21, [1, 1, 1, 2, 2] + [3] * 21 + [4]
    )
    assert overlap.left_out == (3, 4)
    assert overlap.per_class.dice.tolist() == [1, 0.8]
    assert overlap.per_class.outside.tolist() == [1, 0]


def test_matched_column_holds_result_labels():
    merged = make_result([1, 2, 3, 3]).merge([1, 2], into=2)
    overlap = mr.overlap(merged, np.array([[8.0, 8.0, 4.0, np.nan]]))
    assert overlap.per_class.matched.tolist() == [3, 2]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ([1, 2, 0.5], "whole numbers"),
        ([1, 2, -1], "whole numbers"),
        ([1, 2, np.inf], "whole numbers"),
        ([1, 2, 70_000], "whole numbers"),
        ([0, 0, 1], "no label inside the mask"),
        ([1, 2], "shaped like the volume"),
    ],
)
def test_invalid_reference_raises(reference, message):
    with pytest.raises(mr.InputError, match=message):
        compute_overlap([1, 2, 0], reference)
