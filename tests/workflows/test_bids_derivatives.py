"""The BIDS derivatives of a batch."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import napari_mrclust as mr


def write_scan(root, name, seed=0):
    values = np.random.default_rng(seed).normal(100, 3, (12, 10, 8))
    values += 100 * (np.arange(12) // 4)[:, None, None]
    directories = [part for part in name.split("_") if part[:3] in ("sub", "ses")]
    path = root.joinpath(*directories, "anat", f"{name}_T1w.nii.gz")
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(values.astype("f4"), np.diag([-1, 1, 3, 1])).to_filename(path)
    return path


def run_batch(root, **options):
    output = root / "derivatives/mrclust"
    return output, mr.batch(root, "fcm", output, mask=None, jobs=1, **options)


def read_values(path):
    return np.asarray(nib.load(path).dataobj)


def list_derivatives(output):
    return sorted(path.name for path in output.glob("**/anat/*"))


@pytest.mark.parametrize("image_format", ["nii.gz", "nrrd", "ome.zarr"])
def test_segmentations_overlay_source_and_table_joins(tmp_path, image_format):
    source = nib.load(write_scan(tmp_path, "sub-01_ses-a"))
    write_scan(tmp_path, "sub-02", seed=1)
    output, table = run_batch(tmp_path, maps=["membership"], format=image_format)
    for columns in (table, pd.read_csv(output / "cohort.csv", keep_default_na=False)):
        assert list(columns.participant_id) == ["sub-01", "sub-02"]
        assert list(columns.session_id) == ["ses-a", ""]
    description = json.loads((output / "dataset_description.json").read_text())
    assert description["DatasetType"] == "derivative"
    assert description["DatasetLinks"] == {"raw": "../.."}
    prefix = output / "sub-01/ses-a/anat/sub-01_ses-a"
    labels = nib.load(f"{prefix}_dseg.nii.gz")
    np.testing.assert_allclose(labels.affine, source.affine)
    np.testing.assert_array_equal(labels.dataobj, np.round(source.get_fdata() / 100))
    lookup = pd.read_csv(f"{prefix}_dseg.tsv", sep="\t")
    memberships = [
        read_values(f"{prefix}_label-{label}_probseg.nii.gz")
        for label in lookup.abbreviation
    ]
    np.testing.assert_array_equal(
        lookup["index"].to_numpy()[np.argmax(memberships, 0)], labels.dataobj
    )
    assert (output / "sub-02/anat/sub-02_dseg.nii.gz").is_file()


def test_derivatives_follow_edits_reruns_and_removed_subjects(tmp_path):
    write_scan(tmp_path, "sub-01")
    write_scan(tmp_path, "sub-02", seed=1)
    output, _ = run_batch(tmp_path, maps=["membership"])
    cohort = mr.Cohort(output)
    cohort.save("sub-01", cohort.load("sub-01").merge([1, 2]))
    path = output / "sub-01/anat/sub-01_dseg.nii.gz"
    assert len(np.unique(read_values(path))) == 2
    assert len(list(path.parent.glob("*_probseg.nii.gz"))) == 2
    assert "participant_id" in cohort.table
    shutil.rmtree(tmp_path / "sub-02")
    run_batch(tmp_path, maps=["membership"])
    assert len(np.unique(read_values(path))) == 2
    assert not (output / "sub-02/anat").exists()
    run_batch(tmp_path, overwrite=True)
    assert len(np.unique(read_values(path))) == 3


def test_user_changes_are_preserved(tmp_path):
    write_scan(tmp_path, "sub-01")
    output, _ = run_batch(tmp_path)
    description_path = output / "dataset_description.json"
    description = json.loads(description_path.read_text()) | {"Authors": ["A"]}
    description_path.write_text(json.dumps(description))
    (output / "sub-01/anat/sub-01_dseg.nii.gz").write_bytes(b"edited")
    run_batch(tmp_path, overwrite=True)
    assert json.loads(description_path.read_text()) == description
    backup_path = output / "sub-01/anat/changed-1_sub-01_dseg.nii.gz"
    assert backup_path.read_bytes() == b"edited"


def test_space_entity_is_kept(tmp_path):
    write_scan(tmp_path, "sub-01_space-MNI152Lin")
    output, _ = run_batch(tmp_path)
    assert list_derivatives(output) == [
        f"sub-01_space-MNI152Lin_dseg.{suffix}" for suffix in ("json", "nii.gz", "tsv")
    ]


def test_other_input_gives_no_derivatives(tmp_path):
    subjects = {"sub-01": write_scan(tmp_path, "sub-01")}
    table = mr.batch(subjects, "kmeans", tmp_path / "out", mask=None, jobs=1)
    assert "participant_id" not in table
    assert not (tmp_path / "out/dataset_description.json").exists()
    assert not list_derivatives(tmp_path / "out")
