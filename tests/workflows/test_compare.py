from threading import Event

import numpy as np
import pandas as pd
import pytest
from helpers import compute_mean_dice
from numpy.testing import assert_allclose
from scipy.stats import chisquare, f, wilcoxon

import napari_mrclust as mr


@pytest.fixture(scope="module")
def comparison(head):
    methods = [mr.KMeans(n_clusters=3), mr.KMeans(n_clusters=5), "odc"]
    return mr.compare(
        head.volume, methods, mask=head.brain, reference=head.truth, axis=2
    )


def rmse_per_sagittal_slice(result, head):
    values = np.array(list(head.volume.channels.values()), float)
    squares = ((values - np.asarray(result.quantized)) ** 2).sum(axis=0) * head.brain
    voxels = head.brain.sum(axis=(0, 1))
    return np.sqrt(squares.sum(axis=(0, 1))[voxels > 0] / voxels[voxels > 0])


def test_table_matches_scores_computed_from_maps(comparison, head):
    table = comparison.table
    assert list(table.index) == [
        "k-means (n_clusters=3)",
        "k-means (n_clusters=5)",
        "ODC",
    ]
    assert table.classes.tolist() == [3, 5, 3]
    assert (table.seconds > 0).all()
    for name, result in comparison.results.items():
        rmse, row = rmse_per_sagittal_slice(result, head), table.loc[name]
        assert_allclose([row.rmse, row.rmse_sd], [rmse.mean(), rmse.std(ddof=1)], 1e-4)
        dice = compute_mean_dice(result.labels, head.truth * head.brain)
        assert (row.ici, row.mean_dice) == pytest.approx((result.sicm().ici, dice))


def test_pairwise_tables(comparison, head):
    names = list(comparison.results)
    for square in (comparison.f_test, comparison.chi_squared, comparison.paired):
        assert list(square.index) == list(square.columns) == names
        assert_allclose(np.diag(square), 1)
    table = comparison.table
    means = table[[i + e for i in ("me", "mae", "rmse", "psnr") for e in ("", "_sd")]]
    fit = chisquare(means.iloc[0], means.iloc[1], sum_check=False)
    assert comparison.chi_squared.iloc[0, 1] == pytest.approx(fit.pvalue)
    low, high = sorted(table[["rmse", "rmse_sd"]].var(axis=1)[:2])
    assert comparison.f_test.iloc[0, 1] == pytest.approx(2 * f.cdf(low / high, 1, 1))
    three, five = (
        rmse_per_sagittal_slice(comparison.results[n], head) for n in names[:2]
    )
    assert comparison.paired.iloc[0, 1] == pytest.approx(wilcoxon(three, five).pvalue)
    pair = comparison.pairs.set_index(["index", "method", "against"]).loc[
        "rmse", *names[:2]
    ]
    assert pair.difference == pytest.approx((three - five).mean(), 1e-3)
    with pytest.raises(mr.InputError, match="no index 'dice'"):
        comparison.f_test_of("dice")


def test_saving(comparison, head, tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    comparison.save(tmp_path)
    saved = pd.read_csv(tmp_path / "comparison.csv", index_col="method")
    assert_allclose(saved, comparison.table, 1e-7)
    assert len(pd.read_csv(tmp_path / "per_slice.csv")) == 3 * head.volume.shape[2]
    assert len(pd.read_csv(tmp_path / "overlap.csv")) == 9
    other = mr.compare(head.volume, {"=1+1": "kmeans"})
    with pytest.raises(mr.InputError, match="already holds"):
        other.save(tmp_path)
    other.save(tmp_path, overwrite=True)
    assert pd.read_csv(tmp_path / "comparison.csv").method.tolist() == ["'=1+1"]
    assert not (tmp_path / "overlap.csv").exists()
    assert (tmp_path / "mine.txt").read_text() == "kept"


def test_names_are_distinct_and_warnings_name_their_method(head):
    methods = ["pcm", "kmeans", "kmeans", mr.ODC(), mr.ODC.preset("paper")]
    actual = mr.compare(head.volume, [*methods, mr.PCM(n_clusters=6)], mask=head.brain)
    assert len(actual.results) == 6
    assert {"k-means", "ODC", "ODC (paper)"} < set(actual.results)
    assert any(
        n.startswith("PCM (n_clusters=6): Centres coincide") for n in actual.notes
    )


def test_one_slice_has_no_deviation_and_no_paired_test(head):
    actual = mr.compare(head.volume["T1"][20], ["kmeans", "fcm"])
    assert actual.table.rmse.notna().all()
    assert actual.table.rmse_sd.isna().all()
    assert actual.paired.isna().all(axis=None)


def test_cancelling(head):
    cancel = Event()

    def stop_at_the_second(stage, done, total):
        if stage == "Comparing Fuzzy c-means":
            cancel.set()

    with mr.watch(stop_at_the_second, cancel), pytest.raises(mr.Cancelled):
        mr.compare(head.volume, ["kmeans", "fcm"])


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ([], {}, "at least one"),
        (["means"], {}, "not a method"),
        ("fcm", {"axis": 3}, "axis"),
    ],
)
def test_invalid_arguments_raise_input_error(methods, options, message, head):
    with pytest.raises(mr.InputError, match=message):
        mr.compare(head.volume, methods, **options)
