"""No mask is dropped, no scan is substituted and no quantitative map is rescaled."""

from dataclasses import replace

import numpy as np
import pytest
from cohort_files import create_empty_files
from helpers import save_nifti

import napari_mrclust as mr

TUMOUR = np.pad(np.ones((10, 10, 10), np.uint8), 7)


def make_scan(seed, body_adc=800, adc_unit=1.0):
    """Return a body in air, with a tumour whose halves have ADC 700 and 1500."""
    body = np.pad(np.ones((20, 20, 20)), 2)
    adc = np.where(TUMOUR, 700, body * body_adc)
    adc[12:][TUMOUR[12:] > 0] = 1500
    noise = np.random.default_rng(seed).normal(1, 0.02, (2, *body.shape))
    return {"t2": 100 * (body + TUMOUR) * noise[0], "adc": adc * noise[1] * adc_unit}


def write_study(root, scans, mask_stem="seg"):
    for subject, images in scans.items():
        (root / subject).mkdir(parents=True)
        for stem, voxels in (images | {mask_stem: TUMOUR}).items():
            save_nifti(root / subject / f"{stem}.nii", voxels)
    return root


def write_list(root, header, *rows):
    write_study(root, {"a": make_scan(0), "b": make_scan(1)})
    (root / "list.csv").write_text("\n".join([header, *rows]))
    return root / "list.csv"


def run_batch(source, output_directory, **options):
    table = mr.batch(source, mr.KMeans(n_clusters=2), output_directory, **options)
    return table.set_index("subject")


def write_bids(root, **stems_by_subject):
    for subject, stems in stems_by_subject.items():
        for stem in stems.split():
            datatype = "dwi" if stem.endswith(("ADC", "dwi")) else "anat"
            create_empty_files(
                root, f"sub-{subject}/{datatype}/sub-{subject}_{stem}.nii"
            )


@pytest.mark.parametrize("name", ["tumour_mask", "ROI", "seg", "VOI", "GTV", "tumour"])
@pytest.mark.parametrize("layout", ["list", "directories"])
def test_unselected_mask_is_refused_by_name(tmp_path, name, layout):
    if layout == "list":
        source = write_list(tmp_path, f"subject,t2,{name}", "a,a/t2.nii,a/seg.nii")
    else:
        source = write_study(tmp_path / "study", {"a": make_scan(0)}, name)
    with pytest.raises(mr.InputError, match=f"--mask '{name}'"):
        run_batch(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    row = run_batch(source, tmp_path / "out", mask=name).loc["a"]
    assert row["voxels"] == TUMOUR.sum()
    assert name not in row["channels"]


def test_mask_with_unknown_name_fails_its_subject(tmp_path):
    source = write_list(tmp_path, "subject,t2,reader1", "a,a/t2.nii,a/seg.nii")
    assert "'reader1'" in run_batch(source, tmp_path / "out").loc["a", "error"]


def test_blank_mask_cell_fails_only_its_subject(tmp_path):
    rows = "a,a/t2.nii,a/seg.nii", "b,b/t2.nii,"
    table = run_batch(write_list(tmp_path, "subject,t2,mask", *rows), tmp_path / "out")
    assert list(table["status"]) == ["done", "failed"]
    assert "mask is blank" in table.loc["b", "error"]


def test_mask_argument_selects_between_columns(tmp_path):
    row = "a,a/t2.nii,a/adc.nii,a/seg.nii"
    source = write_list(tmp_path, "subject,t2,brain mask,GTV", row)
    with pytest.raises(mr.InputError, match="'GTV'"):
        run_batch(source, tmp_path / "out")
    for column, file_name in (("GTV", "seg.nii"), ("brain mask", "adc.nii")):
        table = run_batch(source, tmp_path / "out", mask=column, dry_run=True)
        assert table.loc["a", "mask"].endswith(file_name)


@pytest.mark.parametrize(
    ("requested", "other"),
    [
        ("echo-4_T2starw", "echo-1_T2starw"),
        ("echo-4_T2starw", "T2starw"),
        ("acq-highres_T1w", "acq-lowres_T1w"),
        ("acq-highres_T1w", "T1w"),
        ("run-2_T1w", "run-1_T1w"),
    ],
)
def test_bids_channel_requires_its_entities(tmp_path, requested, other):
    write_bids(tmp_path, a=f"{requested} {other}", b=requested, c=other)
    table = run_batch(tmp_path, tmp_path / "out", channels=[requested], dry_run=True)
    for subject in ("sub-a", "sub-b"):
        assert table.loc[subject, requested].endswith(f"{subject}_{requested}.nii")
        assert not table.loc[subject, "error"]
    assert f"'{requested}' is missing" in table.loc["sub-c", "error"]


def test_bids_suffix_matches_single_acquisition_and_diffusion_map(tmp_path):
    write_bids(tmp_path, a="acq-b_T1w acq-b_part-phase_T1w T1w_ph dwi acq-x_ADC")
    table = run_batch(tmp_path, tmp_path / "out", dry_run=True)
    assert list(table.columns) == ["T1w", "mask", "error"]
    table = run_batch(tmp_path, tmp_path / "out", channels=["T1w", "adc"], dry_run=True)
    assert table.loc["sub-a", "T1w"].endswith("sub-a_acq-b_T1w.nii")
    assert table.loc["sub-a", "ADC"].endswith("sub-a_acq-x_ADC.nii")


def test_mt_off_is_not_pooled_with_mt_on(tmp_path):
    for seed, state in enumerate(("on", "on", "off")):
        path = tmp_path / f"bids/sub-{seed}/anat/sub-{seed}_mt-{state}_MTS.nii"
        path.parent.mkdir(parents=True)
        save_nifti(path, make_scan(seed)["t2"])
    table = run_batch(tmp_path / "bids", tmp_path / "out", pooled=True, sweep=[])
    assert list(table["status"]) == ["done", "done", "failed"]
    assert "'mt-on_MTS' is missing" in table.loc["sub-2", "error"]


def test_phase_image_is_not_a_channel_of_a_subject_directory(tmp_path):
    create_empty_files(
        tmp_path, "a/t1.nii", "a/t1_ph.nii", "a/t1_real.nii", "b/t1_ph.nii"
    )
    table = run_batch(tmp_path, tmp_path / "out", dry_run=True)
    assert list(table.columns) == ["t1", "mask", "error"]
    assert "only 't1_ph'" in table.loc["b", "error"]


def test_subject_in_other_units_fails_and_leaves_model_unchanged(tmp_path):
    scans = {f"p{i}": make_scan(i, body_adc=400 * i) for i in (1, 2, 3)}
    options = {"pooled": True, "mask": "seg", "sweep": []}
    run_batch(write_study(tmp_path / "a", scans), tmp_path / "expected", **options)
    scans["p0"] = make_scan(0, adc_unit=1e-6)
    table = run_batch(write_study(tmp_path / "b", scans), tmp_path / "out", **options)
    assert list(table["status"]) == ["failed", "done", "done", "done"]
    assert "'adc' is in other units" in table.loc["p0", "error"]
    actual, expected = (mr.load_model(tmp_path / name) for name in ("out", "expected"))
    np.testing.assert_array_equal(actual.fit.rule.centers, expected.fit.rule.centers)
    for subject in ("p1", "p3"):
        centers = mr.load_result(tmp_path / "out" / subject).centers
        np.testing.assert_allclose(sorted(centers[:, 1]), [700, 1500], rtol=0.01)


def test_apply_rescales_adc_only_for_model_without_quantitative_channels():
    model = mr.cluster(make_scan(0), mr.KMeans(n_clusters=2), mask=TUMOUR).model
    scan = make_scan(1, body_adc=400)
    result = mr.apply(model, scan, mask=TUMOUR)
    np.testing.assert_allclose(sorted(result.centers[:, 1]), [700, 1500], rtol=0.01)
    result = mr.apply(replace(model, quantitative=()), scan, mask=TUMOUR)
    np.testing.assert_allclose(sorted(result.centers[:, 1]), [350, 750], rtol=0.02)
    with pytest.raises(mr.InputError, match="other units"):
        mr.apply(model, make_scan(1, adc_unit=1e-3), mask=TUMOUR)
