"""Pooled habitat models, on tumours and scanner gains that differ between patients."""

import re
import shlex
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti

import napari_mrclust as mr

ENHANCING_SLICE_COUNTS = {"p1": 1, "p2": 4, "p3": 7, "p4": 9}
"""How many of a tumour's ten slices enhance."""
TUMOUR = (slice(7, 17),) * 3
MUSCLE = (slice(3, 6),) * 3


def make_scan(enhancing_slice_count, gain=1.0, body_intensity=100, seed=0):
    """A body in air. Its tumour is 200 where it enhances, and 80 elsewhere."""
    t1ce, adc = np.zeros((2, 24, 24, 24), np.float32)
    t1ce[2:22, 2:22, 2:22], adc[2:22, 2:22, 2:22] = body_intensity, 8 * body_intensity
    t1ce[MUSCLE], t1ce[TUMOUR], adc[TUMOUR] = 50, 80, 1200
    t1ce[TUMOUR][:enhancing_slice_count] = 200
    noise = np.random.default_rng(seed).normal(1, 0.02, (2, *adc.shape))
    return {"t1ce": t1ce * noise[0] * gain, "adc": adc * noise[1]}


def make_mask(box):
    mask = np.zeros((24, 24, 24), np.uint8)
    mask[box] = 1
    return mask


def write_study(root, scans):
    seg = make_mask(TUMOUR)
    seg[12:] *= 4
    for name, images in scans.items():
        (root / name).mkdir(parents=True)
        for stem, x in (images | {"seg": seg, "muscle_roi": make_mask(MUSCLE)}).items():
            save_nifti(root / name / f"{stem}.nii", x)
    return root


@pytest.fixture
def study(tmp_path):
    scans = {
        name: make_scan(n, gain=n**2, seed=n)
        for name, n in ENHANCING_SLICE_COUNTS.items()
    }
    return write_study(tmp_path / "study", scans)


def run_pooled_batch(study, **options):
    out = study.parent / "out"
    options = {"pooled": True, "mask": "seg", "sweep": [], **options}
    return mr.batch(study, mr.KMeans(n_clusters=2), out, **options), out


def test_bright_habitat_volume_equals_enhancing_volume(study):
    table, out = run_pooled_batch(study)
    np.testing.assert_allclose(
        table["Class 2 mL"], [n / 10 for n in ENHANCING_SLICE_COUNTS.values()]
    )
    applied = mr.apply(
        out / "model.json", make_scan(3, gain=0.01), mask=make_mask(TUMOUR)
    )
    assert list(applied.classes["voxels"]) == [700, 300]
    assert any("outside the mask" in note for note in applied.notes)


def test_z_scored_scans_are_matched(tmp_path):
    scans = {name: make_scan(n, seed=n) for name, n in ENHANCING_SLICE_COUNTS.items()}
    for images in scans.values():
        images["t1ce"] = (images["t1ce"] - images["t1ce"].mean()) / images["t1ce"].std()
    table, _ = run_pooled_batch(write_study(tmp_path / "study", scans))
    np.testing.assert_allclose(
        table["Class 2 mL"], [n / 10 for n in ENHANCING_SLICE_COUNTS.values()]
    )


def test_model_of_one_tumour_applies_to_another():
    fitted = mr.cluster(make_scan(2), mr.KMeans(n_clusters=2), mask=make_mask(TUMOUR))
    other = mr.apply(fitted, make_scan(9, gain=30), mask=make_mask(TUMOUR))
    assert list(other.classes["voxels"]) == [100, 900]
    unmasked = mr.apply(fitted, make_scan(9, gain=30))
    np.testing.assert_array_equal(unmasked.labels[TUMOUR], other.labels[TUMOUR])
    masked_scan = {name: x * make_mask(TUMOUR) for name, x in make_scan(9).items()}
    with pytest.raises(mr.InputError, match="too little"):
        mr.apply(fitted, masked_scan, mask=make_mask(TUMOUR))


def test_quantitative_channel_is_exempt_from_matching(tmp_path, mrclust):
    scans = {
        name: make_scan(n, gain=n, seed=n) for name, n in ENHANCING_SLICE_COUNTS.items()
    }
    scans["p4"]["adc"] = make_scan(9, body_intensity=40)["adc"]
    study, out = write_study(tmp_path / "study", scans), tmp_path / "out"
    arguments = "--n-clusters 2 --pooled --mask seg --sweep none"
    assert mrclust("batch", "kmeans", study, "-o", out, *arguments.split()).code == 0
    first, last = (mr.load_result(out / name).centers for name in ("p1", "p4"))
    np.testing.assert_allclose(last / first, [[9, 1]] * 2, rtol=0.01)
    np.testing.assert_allclose(last[:, 1], 1200, rtol=0.01)
    scaled = mr.apply(
        out / "model.json", scans["p4"], mask=make_mask(TUMOUR), quantitative=[]
    )
    assert scaled.centers[0, 1] == pytest.approx(1200 * 0.4, rel=0.02)


def test_reference_region_matches_scans_whose_bodies_differ(tmp_path):
    scans = {
        name: make_scan(n, n, body_intensity=40 * n, seed=n)
        for name, n in ENHANCING_SLICE_COUNTS.items()
    }
    study = write_study(tmp_path / "study", scans)
    table, out = run_pooled_batch(
        study, reference_region="muscle_roi", channels=["t1ce"]
    )
    np.testing.assert_allclose(
        table["Class 2 mL"], [n / 10 for n in ENHANCING_SLICE_COUNTS.values()]
    )
    names = {}
    exec(mr.load_result(out / "p2").script(), names)
    assert list(names["result"].classes["voxels"]) == [600, 400]
    with pytest.raises(mr.InputError, match="give this scan's"):
        mr.apply(out / "model.json", study / "p1", mask=study / "p1/seg.nii")


def test_commands_accept_reference_region(study, mrclust, monkeypatch):
    monkeypatch.chdir(study)
    arguments = "{0} -o ../{0} --mask {0}/seg.nii --reference-region {0}/muscle_roi.nii"
    assert not mrclust(
        "run", "kmeans", *arguments.format("p1").split(), "--n-clusters", 2
    ).code
    assert not mrclust(
        "apply", "../p1", *arguments.format("p3").split(), "--quantitative", "adc"
    ).code
    result = mr.load_result("../p3")
    assert list(result.classes["voxels"]) == [300, 700]
    assert "in the reference region: 't1ce'." in "".join(result.notes)


def test_sweep_stability_peaks_at_true_class_count(tmp_path):
    rng = np.random.default_rng(0)
    levels = np.array([[100, 100, 400], [100, 400, 400]])[:, None, None]
    scans = {
        f"p{i}": dict(zip("ab", rng.normal(levels, 20, (2, 9, 20, 3)), strict=True))
        for i in range(6)
    }
    mr.batch(scans, "kmeans", tmp_path, pooled=True, mask="none", adapt=False)
    sweep = pd.read_csv(tmp_path / "sweep.csv", index_col="classes")
    assert list(sweep.index) == list(range(2, 9))
    assert sweep["stability"][3] == 1 > 0.95 > sweep["stability"].loc[4:].max()
    assert sweep["silhouette"].idxmax() == 3
    mr.batch(scans, "kmeans", tmp_path, mask="none")
    assert not (tmp_path / "sweep.csv").exists()


def test_table_has_measures_of_each_habitat(study):
    (study / "p4/t1ce.nii").rename(study / "p4/9_T1_post.nii")
    table, out = run_pooled_batch(study, measure=["adc"])
    assert not table.filter(like="t1ce").isna().any(axis=None)
    row, labels = table.iloc[1], nib.load(out / "p2/labels.nii.gz").get_fdata()
    assert row["channels"] == "t1ce"
    for name in ("t1ce", "adc"):
        values = nib.load(study / f"p2/{name}.nii").get_fdata()[labels == 2]
        assert row[f"Class 2 mean {name}"] == pytest.approx(values.mean())
        assert row[f"Class 2 p90 {name}"] == pytest.approx(
            np.quantile(values, 0.9), 0.01
        )
    classes = pd.read_csv(out / "p2/classes.csv")
    assert classes["centre t1ce"][1] == pytest.approx(row["Class 2 mean t1ce"], 1e-5)
    assert (row["Class 2 share"], row["Class 2 parts"]) == (pytest.approx(0.4), 1)
    assert (row["ITH score"], row["Class 1 border with Class 2 mm2"]) == (0, 100)
    raw, matched = table["Class 2 mean t1ce"], table["Class 2 matched mean t1ce"]
    assert raw.max() / raw.min() > 80
    assert matched.max() / matched.min() < 1.01


def test_habitat_guide_examples_run(study, mrclust, monkeypatch):
    monkeypatch.chdir(study.parent)
    shutil.copytree(study, "later")
    guide = (Path(__file__).parents[2] / "docs" / "habitats.md").read_text("utf-8")
    blocks, names = re.findall(r"^```(sh|py)\n(.*?)^```", guide, re.S | re.M), {}
    for language, code in blocks:
        if language == "py":
            exec(code, names)
        else:
            outcome = mrclust(*shlex.split(code)[1:])
            assert (outcome.code, outcome.err) == (0, "")
    assert list(names["table"]["subject"]) == ["p1", "p3", "p4"]
    fractions = pd.read_csv("tested/cohort.csv")["Class 2 share"]
    np.testing.assert_allclose(
        fractions, [n / 10 for n in ENHANCING_SLICE_COUNTS.values()]
    )
    for option in re.findall(r"\| `(--[^`]+)` \|", guide):
        command = "batch kmeans study -o more --pooled --mask seg --sweep none"
        assert mrclust(*command.split(), *option.split()).code == 0


def test_bright_habitat_correlates_with_enhancement_in_gliomas(
    data_directory, tmp_path
):
    brats = data_directory / "brats"
    table = mr.batch(brats, "kmeans", tmp_path, pooled=True, mask="seg", sweep=[])
    model = mr.load_model(tmp_path)
    bright = model.fit.rule.centers[:, model.channels.index("t1ce")].argmax() + 1
    masks = (
        np.asarray(nib.load(brats / s / "seg.nii.gz").dataobj) for s in table["subject"]
    )
    enhancing = [(seg == 4).sum() / (seg > 0).sum() for seg in masks]
    fraction = table[f"Class {bright} mL"] / table["total mL"]
    assert np.corrcoef(fraction, enhancing)[0, 1] >= 0.55
