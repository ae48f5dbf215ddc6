"""Edits, reruns, moves and kills in sequence, against a cohort's in-memory model."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd
import pytest
from helpers import save_nifti
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from image_files import read_with_itk
from kill_server import run_batch, save_edit, start_server

import napari_mrclust as mr

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")

SIDE = 6
PAINT_LABEL = 3
USER_FILE = "out/p0/notes.txt"
"""With a foreign file in it, a directory is saved entry by entry, not exchanged."""
SUBJECT_INDICES = st.integers(0, 3)


def write_subject(root, number):
    """Write a two-class scan of 1 mm voxels, and return its (z, y, x) labels."""
    labels = np.full((SIDE,) * 3, 2)
    labels[: 1 + number % 4] = 1
    values = np.random.default_rng(number).normal(50 * labels, 2)
    directory = root / "scans" / f"p{number}"
    directory.mkdir(parents=True)
    save_nifti(directory / "t1.nii", values.T.astype(np.float32), np.eye(4))
    return labels


@dataclass
class Handle:
    """A subject opened by one reviewer.

    `loaded_labels` are the model's labels at that time, and `labels` add the reviewer's
    strokes. `write_count` is the machine's at that time.
    """

    cohort: mr.Cohort
    name: str
    result: mr.Result
    loaded_labels: np.ndarray
    labels: np.ndarray
    write_count: int


class CohortMachine(RuleBasedStateMachine):
    """`labels` and `verdicts` hold what the cohort has acknowledged, by subject."""

    def __init__(self, directory, run_until_rename, run_cli, event_counts):
        super().__init__()
        self.directory, self.root = directory, directory / "study"
        self.run_until_rename, self.run_cli = run_until_rename, run_cli
        self.event_counts, self.unique_numbers = event_counts, count(2)
        self.labels, self.verdicts, self.handles = {}, {}, {}
        self.unprocessed = {f"p{i}": write_subject(self.root, i) for i in range(2)}
        self.listed_names = set(self.unprocessed)
        self.write_count = 0
        run_batch(self.root)
        self.acknowledge_batch()
        (self.root / USER_FILE).write_text("keep")

    def acknowledge_batch(self):
        self.labels |= self.unprocessed
        self.unprocessed = {}
        self.write_count += 1
        table = self.read_table()
        assert dict(table["status"]) == dict.fromkeys(self.listed_names, "done")
        for name in self.listed_names:
            assert_volumes_equal(table.loc[name], self.labels[name])

    def read_table(self):
        path = self.root / "out" / "cohort.csv"
        return pd.read_csv(path, index_col="subject", keep_default_na=False)

    def get_done_names(self):
        names = self.read_table().query("status == 'done'").index
        return sorted(set(names) & set(self.labels) & self.listed_names)

    def choose_subject(self, index):
        names = self.get_done_names()
        return names[index % len(names)]

    def choose_voxel(self):
        """Return a voxel that no earlier stroke has painted."""
        indices = np.unravel_index(next(self.unique_numbers), (SIDE,) * 3)
        return tuple(map(int, indices))

    def read_saved_labels(self):
        """Load from a copy, since loading repairs what a kill left behind."""
        copy = shutil.copytree(self.root, self.directory / "copy")
        saved_labels = {
            name: np.array(mr.load_result(copy / "out" / name).labels)
            for name in self.labels
        }
        shutil.rmtree(copy)
        return saved_labels

    def open_handle(self, name):
        cohort, labels = mr.Cohort(self.root / "out"), self.labels[name]
        return Handle(
            cohort, name, cohort.load(name), labels, labels.copy(), self.write_count
        )

    @precondition(lambda self: self.get_done_names())
    @rule(subject_index=SUBJECT_INDICES)
    def paint_in_both_handles(self, subject_index):
        self.event_counts["paint"] += 1
        for handle_index in range(2):
            if handle_index not in self.handles:
                name = self.choose_subject(subject_index)
                self.handles[handle_index] = self.open_handle(name)
            handle, voxel = self.handles[handle_index], self.choose_voxel()
            handle.result = handle.result.paint([voxel], PAINT_LABEL)
            handle.labels[voxel] = PAINT_LABEL

    @precondition(lambda self: self.handles)
    @rule(handle_index=st.integers(0, 1))
    def save_handle(self, handle_index):
        key = sorted(self.handles)[handle_index % len(self.handles)]
        handle = self.handles.pop(key)
        is_outdated = not np.array_equal(handle.loaded_labels, self.labels[handle.name])
        try:
            handle.cohort.save(handle.name, handle.result)
        except mr.InputError:
            if not is_outdated and handle.write_count == self.write_count:
                raise
            self.event_counts["refused save"] += 1
        else:
            assert not is_outdated, f"the save overwrote an edit of {handle.name}"
            self.labels[handle.name] = handle.labels
            self.event_counts["save"] += 1

    @precondition(lambda self: self.get_done_names())
    @rule(
        subject_index=SUBJECT_INDICES, verdict=st.sampled_from(["accepted", "rejected"])
    )
    def judge_subject(self, subject_index, verdict):
        self.event_counts["judge"] += 1
        name, note = self.choose_subject(subject_index), f"n{next(self.unique_numbers)}"
        mr.Cohort(self.root / "out").judge(name, verdict, note)
        self.verdicts[name] = (verdict, note)

    @precondition(lambda self: len(self.listed_names) < 4)
    @rule()
    def add_subject(self):
        self.event_counts["add"] += 1
        number = next(self.unique_numbers)
        self.unprocessed[f"p{number}"] = write_subject(self.root, number)
        self.listed_names.add(f"p{number}")

    @precondition(lambda self: len(self.listed_names) > 2)
    @rule()
    def remove_subject(self):
        self.event_counts["remove"] += 1
        name = min(self.listed_names - {"p0"})
        shutil.rmtree(self.root / "scans" / name)
        self.listed_names.remove(name)
        self.unprocessed.pop(name, None)
        self.handles = {k: h for k, h in self.handles.items() if h.name != name}

    @rule()
    def move_study(self):
        self.event_counts["move"] += 1
        self.root = self.root.rename(self.directory / f"s{next(self.unique_numbers)}")
        self.handles = {}

    @precondition(lambda self: self.get_done_names())
    @rule(subject_index=SUBJECT_INDICES, rename_index=st.integers(0, 30))
    def kill_save(self, subject_index, rename_index):
        name, voxel = self.choose_subject(subject_index), self.choose_voxel()
        new_labels = self.labels[name].copy()
        new_labels[voxel] = PAINT_LABEL
        was_killed = self.run_until_rename(
            rename_index, save_edit, str(self.root), name, voxel, PAINT_LABEL
        )
        self.event_counts["killed save"] += was_killed
        self.write_count += 1
        if not was_killed or np.array_equal(self.read_saved_labels()[name], new_labels):
            self.labels[name] = new_labels

    @rule(rename_index=st.integers(0, 15))
    def kill_batch(self, rename_index):
        if self.run_until_rename(rename_index, run_batch, str(self.root)):
            self.event_counts["killed batch"] += 1
            self.write_count += 1
        else:
            self.acknowledge_batch()

    @rule()
    def resume_batch(self):
        self.event_counts["resume"] += 1
        run_batch(self.root)
        self.acknowledge_batch()

    @precondition(lambda self: self.get_done_names())
    @rule()
    def export_cohort(self):
        self.event_counts["export"] += 1
        directory = self.directory / f"export{next(self.unique_numbers)}"
        pattern = directory / "{subject}.seg.nrrd"
        outcome = self.run_cli("export", self.root / "out", pattern)
        table = self.read_table()
        assert outcome.code == 0 or (table["status"] != "done").any(), outcome.err
        paths = {p.name.split(".")[0]: p for p in directory.glob("*")}
        assert set(paths) == set(table.query("status == 'done'").index)
        for name, path in paths.items():
            exported_labels = read_with_itk(path)[0].T
            assert_volumes_equal(table.loc[name], exported_labels)
            expected = (self.labels | self.unprocessed).get(name, exported_labels)
            np.testing.assert_array_equal(exported_labels, expected)

    @invariant()
    def check_nothing_acknowledged_is_lost(self):
        for name, labels in self.read_saved_labels().items():
            np.testing.assert_array_equal(labels, self.labels[name], err_msg=name)
        table = self.read_table()
        for name in self.listed_names & set(self.verdicts):
            assert tuple(table.loc[name, ["verdict", "note"]]) == self.verdicts[name]
        assert (self.root / USER_FILE).read_text() == "keep"


def assert_volumes_equal(row, labels):
    for label in (1, 2, PAINT_LABEL):
        volume_ml = float(row.get(f"Class {label} mL") or 0)
        assert round(1000 * volume_ml) == (labels == label).sum(), (row.name, label)


@pytest.fixture(scope="module")
def run_until_rename(tmp_path_factory):
    root = tmp_path_factory.mktemp("warm_up")
    for number in range(2):
        write_subject(root, number)
    with start_server(root) as run:
        yield run


@pytest.fixture
def event_counts():
    return Counter()


@pytest.fixture
def make_machine(tmp_path_factory, run_until_rename, mrclust, event_counts):
    return lambda: CohortMachine(
        tmp_path_factory.mktemp("machine"), run_until_rename, mrclust, event_counts
    )


def test_random_sequences_lose_nothing(make_machine, event_counts):
    run_state_machine_as_test(
        seed(0)(make_machine),
        settings=settings(
            max_examples=8,
            stateful_step_count=25,
            phases=[Phase.generate],  # shrinking would take minutes
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert set(+event_counts) == {
        *("paint", "save", "refused save", "judge", "add", "remove", "move"),
        *("killed save", "killed batch", "resume", "export"),
    }


@pytest.mark.parametrize(
    ("subject_index", "next_rule"), [(0, "resume_batch"), (1, "export_cohort")]
)
def test_kill_at_each_rename_of_save(
    make_machine, event_counts, subject_index, next_rule
):
    machine = make_machine()
    machine.paint_in_both_handles(subject_index)
    machine.save_handle(0)
    machine.judge_subject(subject_index, "accepted")
    for rename_index in count():
        machine.kill_save(subject_index, rename_index)
        getattr(machine, next_rule)()
        machine.check_nothing_acknowledged_is_lost()
        if event_counts["killed save"] <= rename_index:
            break
    assert rename_index > 3


def test_kill_at_each_rename_of_batch(make_machine, event_counts):
    for rename_index in count():
        machine = make_machine()
        machine.paint_in_both_handles(0)
        machine.save_handle(0)
        machine.judge_subject(1, "rejected")
        machine.add_subject()
        machine.kill_batch(rename_index)
        machine.check_nothing_acknowledged_is_lost()
        machine.resume_batch()
        machine.check_nothing_acknowledged_is_lost()
        if event_counts["killed batch"] <= rename_index:
            break
    assert rename_index > 3


SEQUENCES = {
    "concurrent saves": [
        ("paint_in_both_handles", 0),
        ("save_handle", 0),
        ("save_handle", 0),
    ],
    "added subject": [
        ("paint_in_both_handles", 0),
        ("save_handle", 0),
        ("judge_subject", 1, "rejected"),
        ("add_subject",),
        ("resume_batch",),
    ],
    "removed subject": [("add_subject",), ("remove_subject",), ("resume_batch",)],
    "moved study": [
        ("move_study",),
        ("paint_in_both_handles", 1),
        ("save_handle", 0),
        ("resume_batch",),
    ],
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequence_then_export(make_machine, name):
    machine = make_machine()
    for rule_name, *arguments in SEQUENCES[name]:
        getattr(machine, rule_name)(*arguments)
        machine.check_nothing_acknowledged_is_lost()
    machine.export_cohort()
