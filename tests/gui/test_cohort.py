"""Reviewing the subjects of a batch in a real viewer."""

import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti
from qtpy.QtCore import Qt

import napari_mrclust as mr

NO_MODIFIER = Qt.KeyboardModifier.NoModifier


@pytest.fixture
def batch_directory(tmp_path):
    """A batch of five subjects with regions at different z; p3's is the largest."""
    rng = np.random.default_rng(0)
    for i in range(5):
        (subject_directory := tmp_path / "study" / f"p{i}").mkdir(parents=True)
        region, extent = np.zeros((30, 30, 30), np.uint8), 20 if i == 3 else 4
        region[2 : 2 + extent, 2 : 2 + extent, 5 * i : 5 * i + 3] = 1
        save_nifti(subject_directory / "seg.nii", region)
        for name in ("t1", "t2"):
            save_nifti(
                subject_directory / f"{name}.nii", rng.normal(100, 10, region.shape)
            )
    mr.batch(
        tmp_path / "study",
        "kmeans",
        tmp_path / "out",
        pooled=True,
        mask="seg",
        sweep=[],
    )
    return tmp_path / "out"


def read_cohort_table(directory):
    return pd.read_csv(directory / "cohort.csv", index_col="subject")


def test_keys_navigate_subjects_and_write_verdicts(ui, batch_directory):
    session, bar = ui.session, ui.main.cohort
    assert not bar.native.isVisible()
    ui.viewer.layers.clear()
    ui.viewer.open(batch_directory, plugin="napari-mrclust")
    ui.wait_until_idle()
    assert bar.native.isVisible()
    assert (session.cohort_review.subject, session.slice) == ("p3", (0, 15))
    assert "total mL high" in bar.warning.text()
    layers = sorted(layer.name for layer in ui.viewer.layers)
    session.channel = "t2"
    session.update(session.result.merge([1, 2]))
    bar.note.value = "merged"
    ui.press_key("Return")
    ui.wait_until(lambda: session.cohort_review.subject == "p0")
    ui.wait_until_idle()
    row = read_cohort_table(batch_directory).loc["p3"]
    assert list(row[["verdict", "note", "edited", "Class 2 mL"]]) == [
        "accepted",
        "merged",
        True,
        0,
    ]
    assert sorted(layer.name for layer in ui.viewer.layers) == layers
    assert (session.channel, session.slice, bar.note.value) == ("t2", (0, 0), "")
    displayed_volume = mr.from_layers(ui.viewer.layers["t1"], ui.viewer.layers["t2"])
    assert {path.parent.name for path in displayed_volume.files} == {"p0"}
    np.testing.assert_array_equal(displayed_volume["t2"], session.volume["t2"])
    assert (len(session.runs), session.unsaved()) == (1, [])
    for key, modifiers, name in [
        ("Backspace", Qt.KeyboardModifier.ShiftModifier, "p1"),
        ("PageDown", NO_MODIFIER, "p2"),
        ("PageUp", NO_MODIFIER, "p1"),
    ]:
        ui.press_key(key, modifiers)
        ui.wait_until(lambda name=name: session.cohort_review.subject == name)
        ui.wait_until_idle()
    assert list(read_cohort_table(batch_directory)["verdict"].fillna("")) == [
        "rejected",
        "",
        "",
        "accepted",
        "",
    ]
    bar.subjects.value = "p4"
    ui.wait_until(lambda: session.cohort_review.subject == "p4")
    ui.click_button(bar.buttons["Accept subject"])
    assert "2 of 5 have no verdict" in ui.main.activity.status.text()


def test_scripted_navigation_preserves_edits(plugin_viewer, batch_directory):
    session = mr.Session.of(plugin_viewer)
    mr.Cohort(batch_directory).judge("p3", "accepted")
    session.open_cohort(batch_directory)
    assert session.cohort_review.subject == "p0"
    transition = session.cohort_review.plan_transition("p1")
    loaded_result = transition()
    session.update(session.result.merge([1, 2]))
    with pytest.raises(mr.InputError, match="edited meanwhile"):
        session.cohort_review.finish_transition(transition, loaded_result)
    session.show(mr.cluster(session.volume, "kmeans"))
    with pytest.raises(mr.InputError, match="show 'p0' first"):
        session.judge_subject("accepted")
    session.next_subject()
    assert session.cohort_review.subject == "p1"
    assert read_cohort_table(batch_directory)["Class 2 mL"]["p0"] == 0
