"""Grouping of files into subjects by name. Most files are empty and never opened."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from cohort_files import create_empty_files, discover_subjects, get_channel_names
from helpers import save_nifti

import napari_mrclust as mr


def create_layout(root, directories, stems):
    create_empty_files(
        root, *(f"{f}/{s}.nii.gz" for f in directories.split() for s in stems.split())
    )


def test_directories_by_contrast_are_grouped_by_subject(tmp_path):
    create_layout(tmp_path, "T2", "p0 p1 p10")
    create_layout(tmp_path, "T1", "p0_T1w p1_T1w p10_T1w")
    create_layout(tmp_path, "masks", "p0_seg p1 p10")
    subjects = discover_subjects(tmp_path, "masks")
    assert get_channel_names(subjects) == {
        name: ["T1", "T2"] for name in ("p0", "p1", "p10")
    }
    assert subjects["p1"].files["T2"] == tmp_path / "T2/p1.nii.gz"
    assert subjects["p0"].mask == tmp_path / "masks/p0_seg.nii.gz"
    create_empty_files(tmp_path, "T1/p2_flair.nii.gz")
    with pytest.raises(mr.InputError, match="two ways"):
        discover_subjects(tmp_path)


@pytest.mark.parametrize(
    ("directories", "stems"),
    [
        ("controls patients", "p0 p1 p2"),
        ("controls patients", "01 02"),
        ("group1 group2", "alice bob"),
        ("before after", "alice bob"),
        ("controls", "alice_t1 bob_t1"),
        ("controls", "alice_t1 bob_t2"),
        ("controls", "p1_t1 p2_t2"),
        ("controls", "t1_p1 t2_p2"),
        ("p0 p1", "visit1_t1 visit1_t2 visit2_t1 visit2_t2"),
        ("p0 p1", "t1_baseline t1_followup"),
        ("p0 p1", "t1_2019 t2_2021"),
        ("p0 p1", "t2_pre t2_post"),
        ("p0 p1", "baseline month6"),
        ("p0 p1", "scan1 scan2"),
        ("p0 p1", "ses-a_T1w ses-b_T2w"),
        ("sub-01", "sub-01_T1w sub-01_space-MNI_T2w"),
    ],
)
def test_ambiguous_layout_error_shows_both_interpretations(
    tmp_path, directories, stems
):
    create_layout(tmp_path, directories, stems)
    with pytest.raises(
        mr.InputError, match=r"(?s)two ways.*\(1\).*\(2\).*CSV"
    ) as error:
        discover_subjects(tmp_path)
    assert str(error.value).count(f"'{stems.split()[0]}'") >= 2


@pytest.mark.parametrize(
    ("directories", "stems"),
    [
        ("alice bob", "t1 t2 adc ktrans uptake"),
        ("alice", "t1_pre t1_post"),
        ("alice", "t2_ax t2_sag b0 b800"),
        ("alice", "3_t1_mprage_p2 5_t2_tse_p3"),
        ("alice", "study1_T1W study1_FLAIR"),
        ("alice", "dce_1 dce_2 echo1 echo2"),
        ("alice", "Ax_T1 Sag_T2 reg_flair"),
        ("p0 p1", "uptake washout"),
        ("T1 T2", "t1 flair"),
        ("PD_012 PD_013", "t1 pd"),
    ],
)
def test_unambiguous_names_are_channels_of_one_subject(tmp_path, directories, stems):
    create_layout(tmp_path, directories, stems)
    subjects = discover_subjects(tmp_path)
    assert list(subjects) == directories.split()
    assert {(s.error, len(s.files)) for s in subjects.values()} == {
        ("", len(stems.split()))
    }


def test_explicit_channels_resolve_ambiguity(tmp_path):
    create_layout(tmp_path, "p0 p1", "scan1 scan2")
    subjects = discover_subjects(tmp_path, channels=["scan1", "scan2"]).values()
    assert [subject.error for subject in subjects] == ["", ""]


def test_dicom_directories_of_different_visits_are_rejected(tmp_path):
    create_empty_files(tmp_path, "p0/visit1/1.dcm", "p0/visit2/1.dcm")
    with pytest.raises(mr.InputError, match="different visits"):
        discover_subjects(tmp_path)


@pytest.mark.parametrize("subdirectory", ["", "/anat"])
def test_file_of_another_subject_fails_only_its_directory(tmp_path, subdirectory):
    for name in ("sub-01", "sub-02", "sub-03"):
        create_layout(tmp_path, name + subdirectory, f"{name}_T1w")
    create_layout(tmp_path, f"sub-03{subdirectory}", "sub-04_T2w")
    first, second, third = (
        subject.error for subject in discover_subjects(tmp_path).values()
    )
    assert first == second == ""
    assert "sub-04_T2w" in third


def test_bids_spaces_and_chunks_are_never_joined(tmp_path):
    create_layout(
        tmp_path, "sub-1/anat", "sub-1_T1w sub-1_space-MNI_T1w sub-1_space-MNI_T2w"
    )
    create_layout(tmp_path, "sub-2/anat", "sub-2_chunk-1_T1w sub-2_chunk-2_T1w")
    create_layout(tmp_path, "sub-3/anat", "sub-3_space-MNI_T1w sub-3_space-MNI_T2w")
    subjects = discover_subjects(tmp_path)
    assert get_channel_names(subjects) == {
        "sub-1": ["T1w"],
        "sub-2_chunk-1": ["T1w"],
        "sub-2_chunk-2": ["T1w"],
        "sub-3": ["T1w", "T2w"],
    }
    assert subjects["sub-1"].files["T1w"].name == "sub-1_T1w.nii.gz"
    assert not subjects["sub-1"].optional_files


def test_dry_run_lists_files_and_writes_nothing(tmp_path, mrclust):
    create_layout(tmp_path, "a b", "t1 t2 adc seg")
    before = sorted(tmp_path.rglob("*"))
    outcome = mrclust("batch", "tissues", tmp_path, "--mask", "seg", "--dry-run")
    assert outcome.code == 0
    assert outcome.out.split()[:8] == [
        *("a", "t1", os.path.join("a", "t1.nii.gz")),  # noqa: PTH118
        *("t2", os.path.join("a", "t2.nii.gz")),  # noqa: PTH118
        *("mask", os.path.join("a", "seg.nii.gz"), "b"),  # noqa: PTH118
    ]
    table = mr.batch(tmp_path, "fcm", tmp_path / "out", mask="auto", dry_run=True)
    assert table["adc"][1] == str(tmp_path / "b/adc.nii.gz")
    assert sorted(tmp_path.rglob("*")) == before


def test_subject_list_column_with_missing_paths_raises(tmp_path):
    create_layout(tmp_path, "a", "t1 t2")
    list_path = tmp_path / "list.csv"
    list_path.write_text(
        "subject,T1,TSE,PD,seen\na,a/t1.nii.gz,a/t2,no,1/2/24\nTotal,1,1"
    )
    table = mr.batch(list_path, "tissues", tmp_path / "out", dry_run=True)
    assert list(table["subject"]) == ["a"]
    assert list(table.columns) == ["subject", "T1", "TSE", "mask", "error"]
    assert table["TSE"][0] == str(tmp_path / "a/t2.nii.gz")
    for heading, cell in (("T2", "lost"), ("second", "a/lost")):
        list_path.write_text(f"subject,T1,{heading}\na,a/t1.nii.gz,{cell}")
        with pytest.raises(mr.InputError, match=f"Column '{heading}'.*line 2"):
            discover_subjects(list_path)


@pytest.mark.parametrize("seed", range(5))
def test_mutated_subject_list_parses_or_raises_input_error(tmp_path, seed):
    create_layout(tmp_path, "a b", "t1 m")
    text = b'subject,visit,T1,mask\r\na,1,a/t1.nii.gz,a/m\r\n"b",,b/t1.nii.gz,\r\n'
    fragments = [*(bytes([c]) for c in b'\0\xff",;\t\n\r/\\~*. '), b"x" * 5000, b"../"]
    rng, parsed_count = random.Random(seed), 0
    for _ in range(100):
        mutated = bytearray(text)
        for _ in range(rng.randint(1, 4)):
            offset = rng.randrange(len(mutated) + 1)
            mutated[offset : offset + rng.choice([0, 1, 1, 9])] = rng.choice(
                [*fragments, b""]
            )
        (tmp_path / "list.csv").write_bytes(mutated)
        try:
            subjects = discover_subjects(tmp_path / "list.csv")
        except mr.InputError:
            continue
        parsed_count += 1
        assert all(s.directory_name and (s.files or s.error) for s in subjects.values())
    assert 0 < parsed_count < 100


@pytest.mark.skipif(sys.platform != "linux", reason="names are always Unicode")
def test_non_ascii_names_work_in_ascii_locale(tmp_path):
    save_nifti(tmp_path / "Zoë.nii", np.random.default_rng(0).random((6, 6, 6)))
    (tmp_path / "list.csv").write_bytes("subject,t1\nZoë,Zoë.nii".encode())
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = ["-m", "napari_mrclust", "batch", "kmeans", "list.csv", "-o", "out"]
    outcome = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=os.environ | ascii_locale,
        capture_output=True,
    )
    assert (outcome.returncode, outcome.stderr) == (0, b"")
    assert (tmp_path / "out/Zoë/labels.nii.gz").exists()
    assert "Zoë,done" in (tmp_path / "out/cohort.csv").read_text("utf-8")
