import pandas as pd
import pytest
from numpy.testing import assert_allclose

import napari_mrclust as mr


def test_compare_command_matches_api(mrclust, head_files, head_directory, tmp_path):
    mask, truth = head_directory / "brain.nii.gz", head_directory / "truth.nii.gz"
    method_specs = "kmeans,fcm:fuzziness=1.5:n-clusters=3,odc:paper:min_poles=13"
    args = [
        "--methods",
        method_specs,
        "--n-clusters",
        4,
        "--axis",
        "coronal",
        "--mask",
        mask,
    ]
    outcome = mrclust(
        "compare", *head_files, *args, "--reference", truth, "-o", tmp_path
    )
    assert outcome.code == 0
    assert "over coronal slices" in outcome.out
    methods = [
        mr.KMeans(n_clusters=4),
        mr.FuzzyCMeans(n_clusters=3, fuzziness=1.5),
        mr.ODC.preset("paper", min_poles=13),
    ]
    table = mr.compare(head_files, methods, mask=mask, reference=truth, axis=1).table
    saved = pd.read_csv(tmp_path / "comparison.csv", index_col="method")
    assert_allclose(saved.drop(columns="seconds"), table.drop(columns="seconds"), 1e-7)
    repeated = mrclust("compare", *head_files, "-o", tmp_path)
    assert repeated.code == 1
    assert "already holds" in repeated.err


def test_sweep_range_is_inclusive(mrclust, head_files, tmp_path):
    outcome = mrclust("compare", *head_files, "--sweep", "2:4", "-o", tmp_path)
    assert "Best class count" in outcome.out
    assert pd.read_csv(tmp_path / "sweep.csv").classes.tolist() == [2, 3, 4]


def test_each_swept_method_gets_a_directory(mrclust, head_files, tmp_path):
    args = "--sweep", "2:3", "--methods", "kmeans,fcm", "-q"
    assert mrclust("compare", *head_files, *args, "-o", tmp_path).out == ""
    assert {p.parent.name for p in tmp_path.glob("*/sweep.png")} == {"kmeans", "fcm"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--methods kmeans,nope", "'nope' is not a method"),
        ("--methods fcm:fuzz=2", "no parameter 'fuzz'"),
        ("--methods fcm:fuzziness=high", "fuzziness should be a valid number"),
        ("--methods odc:book", "no preset 'book'"),
        ("--methods odc:paper:paper", "more than one preset"),
        ("--methods kmeans,odc --sweep 2:4", "finds its own class count"),
        ("--sweep 5", "FIRST:LAST"),
        ("--sweep 2:99999999999", "from 2 to 255"),
        ("--sweep 2:4 --n-clusters 3", "neither"),
        ("--reference missing.nii", "missing.nii"),
    ],
)
def test_invalid_arguments_write_no_output(
    args, message, mrclust, head_files, tmp_path
):
    outcome = mrclust("compare", *head_files, *args.split(), "-o", tmp_path / "out")
    assert outcome.code == 1
    assert message in outcome.err
    assert not any(tmp_path.iterdir())
