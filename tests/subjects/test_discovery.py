"""Subject discovery. The files are empty, since none is opened."""

import pytest
from cohort_files import create_empty_files, discover_subjects, get_channel_names
from hypothesis import example, given
from hypothesis import strategies as st

import napari_mrclust as mr
from napari_mrclust.subjects.subject import Subject


def test_bids_with_sessions_runs_echoes_and_derivatives(tmp_path):
    anat = {
        "sub-01": "FLAIR T1w T2w defacemask dseg T1map",
        "sub-02/ses-a": "acq-fast_run-2_T1w acq-fast_run-10_T1w ce-gad_T1w",
        "sub-02/ses-b": "echo-1_T2w echo-2_T2w part-mag_T1w part-phase_T1w",
    }
    for relative_directory, suffixes in anat.items():
        stem = relative_directory.replace("/", "_")
        create_empty_files(
            tmp_path,
            *(f"{relative_directory}/anat/{stem}_{s}.nii.gz" for s in suffixes.split()),
        )
    create_empty_files(
        tmp_path,
        "sub-01/anat/sub-01_T1w.json",
        "sub-01/anat/._sub-01_PDw.nii.gz",
        "sub-01/func/sub-01_task-rest_bold.nii.gz",
        "sub-02/ses-c/dwi/sub-02_ses-c_dwi.nii.gz",
        "sub-03/dwi/sub-03_dwi.nii.gz",
        "derivatives/bet/sub-01/anat/sub-01_desc-brain_mask.nii.gz",
        "derivatives/bet/sub-02/ses-a/anat/sub-02_ses-a_desc-brain_mask.nii.gz",
    )
    subjects = discover_subjects(tmp_path)
    assert get_channel_names(subjects) == {
        "sub-01": ["T1w", "T2w", "FLAIR"],
        "sub-02_ses-a": ["T1w", "ce-gad_T1w"],
        "sub-02_ses-b": ["T1w", "echo-1_T2w", "echo-2_T2w"],
        "sub-03": [],
    }
    assert "run-2" in subjects["sub-02_ses-a"].files["T1w"].name
    assert "2 runs" in subjects["sub-02_ses-a"].notes[0]
    assert "no anat" in subjects["sub-03"].error
    assert list(subjects["sub-01"].select_channels(["t1map", "t2"]).files) == [
        "T1map",
        "T2w",
    ]
    masked = discover_subjects(
        tmp_path, f"{tmp_path}/derivatives/**/{{subject}}_*_mask.nii.gz"
    )
    assert masked["sub-02_ses-a"].mask.name == "sub-02_ses-a_desc-brain_mask.nii.gz"
    assert "matches 0 files" in masked["sub-02_ses-b"].error


def test_channel_names_exclude_masks_and_subject_prefix(tmp_path):
    create_empty_files(
        tmp_path,
        *(f"case 2/{n}.nii.gz" for n in ("flair", "seg", "t1", "t1ce", "outline")),
        *(f"case 10/case 10_{n}.nii" for n in ("T1", "GOLD_STANDARD", "outline")),
        *(f"lesion [3]/visit1_{n}.nii" for n in ("t2", "t1", "outline")),
        "case 2/preview.png",
        "empty/notes.txt",
        ".hidden/t1.nii",
        "earlier/.batch/cohort.csv.json",
    )
    subjects = discover_subjects(tmp_path, "*outline.nii*")
    assert get_channel_names(subjects) == {
        "case 2": ["t1", "flair", "t1ce"],
        "case 10": ["T1"],
        "empty": [],
        "lesion [3]": ["t1", "t2"],
    }
    assert subjects["lesion [3]"].mask == tmp_path / "lesion [3]/visit1_outline.nii"
    assert subjects["empty"].error


def test_dicom_directories_name_channels_only_if_they_state_contrast(tmp_path):
    create_empty_files(
        tmp_path, "a/T2/1.dcm", "a/T1/1.dcm", "b/1.2.3/5/1.dcm", "b/preview.png"
    )
    create_empty_files(tmp_path, "c/1.dcm", "d/7/1.dcm", "d/mask.nii", "e/photo.png")
    assert {name: s.files for name, s in discover_subjects(tmp_path).items()} == {
        "a": {"T1": tmp_path / "a/T1", "T2": tmp_path / "a/T2"},
        "b": {"image": tmp_path / "b"},
        "c": {"image": tmp_path / "c"},
        "d": {"7": tmp_path / "d/7"},
        "e": {"photo": tmp_path / "e/photo.png"},
    }


def test_missing_mask_does_not_fall_back_to_working_directory(tmp_path, monkeypatch):
    create_empty_files(
        tmp_path, "a/t1.nii", "a/mask.nii", "b/t1.nii", "mask.nii", "shared.nii"
    )
    monkeypatch.chdir(tmp_path)
    assert discover_subjects(tmp_path, "mask.nii")["b"].error
    assert (
        discover_subjects(tmp_path, "shared.nii")["b"].mask == tmp_path / "shared.nii"
    )
    with pytest.raises(mr.InputError, match="'brian' is not one of"):
        discover_subjects(tmp_path, "brian")


@pytest.mark.parametrize(
    "text",
    [
        'subject,T1,T2,mask\n007,a/1.nii,a/2.nii,a/m.nii\nTête,"b,;/1.nii",,\n',
        "\ufeffSUBJECT ID;Age;T1;T2;Brain Mask;seg;;\r\n;;;;;;;\r\n"
        "007;1,5;a\\1.nii; a\\2.nii ;a\\m.nii;a\\s.nii;;\r\n\r\n"
        'Tête;7;"b,;\\1.nii";n/a\r\n',
        'sep=;\nMy study;\n\nT1;T2;mask;Name\n"""a/1.nii""";a/2.nii;a/m.nii;007\n'
        '"b,;/1.nii";;;Tête',
        "name\tparticipant_id\tT1\tT2\tMASK\rAnn\t007\ta/1.nii\ta/2.nii\ta/m.nii\r"
        "Bob\tTête\tb,;/1.nii\r",
    ],
)
def test_subject_list_accepts_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    subjects = discover_subjects(tmp_path / "list.csv", "head")
    assert {name: (s.files, s.mask) for name, s in subjects.items()} == {
        "007": (
            {"T1": tmp_path / "a/1.nii", "T2": tmp_path / "a/2.nii"},
            tmp_path / "a/m.nii",
        ),
        "Tête": ({"T1": tmp_path / "b,;/1.nii"}, "head"),
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("subject,t1\nTête,a.nii".encode("cp1252"), "CSV UTF-8"),
        ("subject,t1\na,a.nii".encode("utf-16"), "CSV UTF-8"),
        (b"", "row of headings"),
        (b"a,a.nii\nb,b.nii", "row of headings"),
        (b"subject,age\na,3", "No column"),
        (b"subject,t1\na,a.nii\nA,b.nii", "'a' is listed more than once"),
        (b"subject,t1,T1\na,a.nii,b.nii", "Column 2 .* heading of its own"),
        (b"subject,t1\na,a.nii\n\n,b.nii", "Line 4 .* no subject name"),
        (b"subject,t1\na,my,scan.nii", "Line 2 .* more cells"),
    ],
)
def test_invalid_subject_list_raises_with_cause(tmp_path, content, cause):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(mr.InputError, match=cause):
        discover_subjects(tmp_path / "list.csv")


def test_session_column_extends_subject_name(tmp_path):
    (tmp_path / "list.csv").write_text("id,visit,t1\na,1,x.nii\na,2,y.nii\nb,,z.nii")
    assert list(discover_subjects(tmp_path / "list.csv")) == ["a_1", "a_2", "b"]


def test_files_without_subject_directories_are_rejected(tmp_path):
    create_empty_files(tmp_path, "a.nii", "b.nii")
    with pytest.raises(mr.InputError, match="its own directory"):
        discover_subjects(tmp_path)
    assert get_channel_names(discover_subjects(sorted(tmp_path.iterdir()))) == {
        "a": ["image"],
        "b": ["image"],
    }


@given(st.text(), st.text())
@example("..", "")
@example("../../x", "/etc/x")
@example("C:\\x", ".batch")
@example("Cohort.CSV", "nul.txt")
@example("a/b", "a_b")
@example("頭" * 200, "頭" * 201)
def test_directory_name_is_unique_and_portable(first, second):
    directory_names = {name: Subject(name).directory_name for name in (first, second)}
    assert len(set(directory_names.values())) == len(directory_names)
    for directory_name in directory_names.values():
        assert 0 < len(directory_name.encode()) < 240
        assert not set(directory_name) & set('/\\:*?"<>|\0\n')
        assert directory_name == directory_name.strip(". ")
        assert directory_name.lower() not in ("cohort.csv", "nul.txt")
