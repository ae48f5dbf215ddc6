"""Randomly corrupted files either raise InputError or give the original labels."""

import gzip
import json
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import napari_mrclust as mr
from napari_mrclust.results.storage.serialization import write_document

FORMAT_1 = Path(__file__).parents[1] / "saved" / "format-1"
INVALID_VALUES = [
    *(None, True, "", "x", "../x", "\0", "#000000", [], {}, [[]], [0], [1, 1, 1]),
    *(0, 1, -1, 2, 255, 65_536, 10**9, 10**30, 10**400, 0.5, -1e308, 1e-308),
    *(float("nan"), float("inf"), {"kind": "mark"}, {"kind": []}),
]
EXAMPLE_COUNT = 150
VERSIONS = ["1", "2", "3", "tissues"]
MODELS = sorted((FORMAT_1 / "models").iterdir())
with_random_seed = given(seed=st.integers(0, 2**32))


@pytest.fixture(scope="module")
def studies(tmp_path_factory, head_directory):
    """Studies of two scans and a result: of each format version, and of tissues."""
    root = tmp_path_factory.mktemp("studies")
    shutil.copytree(FORMAT_1, root / "1", ignore=shutil.ignore_patterns("models"))
    shutil.copytree(FORMAT_1.with_name("format-2"), root / "2")
    (root / "2" / "tissues").rename(root / "2" / "result")
    shutil.copytree(root / "1", root / "3")
    result = root / "3" / "result"
    mr.load_result(result).merge([1, 3]).undo().save(result, overwrite=True)
    (study := root / "tissues").mkdir()
    scans = [shutil.copy(head_directory / f"t{i}.nii.gz", study) for i in (1, 2)]
    tissues = mr.segment_tissues(scans, head_directory / "brain.nii.gz")
    tissues.paint([(20, 20, 20), (20, 21, 20)], 4).save(study / "result")
    return root


def iter_json_entries(node):
    """Yield each (container, key) in `node`; of a list, only the first two."""
    keys = node if isinstance(node, dict) else range(min(len(node), 2))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_json_entries(node[key])


def mutate_json(text, rng):
    document = json.loads(text)
    entries = list(iter_json_entries(document))
    (node, key), (other, other_key) = (
        entries[i] for i in rng.integers(len(entries), size=2)
    )
    mutation = rng.integers(6)
    if mutation == 0:
        del node[key]
    elif mutation == 1:
        node[key] = json.loads(json.dumps(other[other_key]))
    elif mutation == 2 and isinstance(node[key], list):
        node[key] = node[key] * 2
    else:
        node[key] = INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
    return json.dumps(document)


def read_labels(study, name="result"):
    """Read with nibabel, in canonical axis order."""
    image = nib.as_closest_canonical(nib.load(study / name / "labels.nii.gz"))
    return np.asarray(image.dataobj).T


def reopen_and_save(study, has_sources):
    """Return the labels of the reopened result, and those that it saves."""
    if not has_sources:
        (study / "t1.nii.gz").unlink()
        with suppress(OSError):  # the record also names the scan's original path
            path = study / "result" / "result.json"
            path.write_bytes(path.read_bytes().replace(b"t1.nii", b"gone.nii"))
    result = mr.load_result(study / "result")
    result.script()
    result.save(study / "again")
    return [np.asarray(result.labels), read_labels(study, "again")]


def assert_refused_or_equal(study, rng, expected):
    with suppress(mr.InputError), np.errstate(all="ignore"):
        for labels in reopen_and_save(study, has_sources=rng.integers(2)):
            np.testing.assert_array_equal(labels, expected)


def apply_model(path):
    scans = [FORMAT_1 / "t1.nii.gz", FORMAT_1 / "t2.nii.gz"]
    result = mr.apply(path, scans, mask="auto")
    result.slices()
    result.raster("membership")[:, 10]
    return np.asarray(result.labels)


@pytest.fixture(scope="module")
def get_undamaged_model(tmp_path_factory):
    """Return a model's JSON in the current format, and the labels that it gives."""

    @cache
    def convert_model(packed):
        path = tmp_path_factory.mktemp("model") / "model.json"
        path.write_bytes(gzip.decompress(packed.read_bytes()))
        expected = apply_model(path)
        write_document(path, mr.load_model(path))
        np.testing.assert_array_equal(apply_model(path), expected)
        return path.read_text(), expected

    return convert_model


@pytest.mark.parametrize("has_sources", [True, False])
@pytest.mark.parametrize("version", VERSIONS)
def test_undamaged_directory_is_not_refused(studies, tmp_path, version, has_sources):
    shutil.copytree(studies / version, tmp_path, dirs_exist_ok=True)
    for labels in reopen_and_save(tmp_path, has_sources):
        np.testing.assert_array_equal(labels, read_labels(studies / version))
    assert mr.load_result(tmp_path / "result").has_sources == has_sources


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["result.json", "model.json"])
@pytest.mark.parametrize("version", VERSIONS)
@settings(max_examples=EXAMPLE_COUNT // 5)
@with_random_seed
def test_mutated_record_is_refused_or_gives_same_labels(
    studies, tmp_path_factory, version, name, seed
):
    rng, study = np.random.default_rng(seed), tmp_path_factory.mktemp("study")
    shutil.copytree(studies / version, study, dirs_exist_ok=True)
    path = study / "result" / name
    path.write_text(mutate_json(path.read_text(), rng))
    assert_refused_or_equal(study, rng, read_labels(studies / version))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=EXAMPLE_COUNT)
@with_random_seed
def test_mutated_model_is_refused_or_gives_valid_labels(
    get_undamaged_model, tmp_path_factory, seed
):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("m") / "model.json"
    packed = MODELS[rng.integers(len(MODELS))]
    text, expected = get_undamaged_model(packed)
    path.write_text(mutate_json(text, rng))
    with suppress(mr.InputError), np.errstate(all="ignore"):
        np.testing.assert_array_equal(apply_model(path), expected)
    # Format 1 has no digest, so a mutation may be another valid model.
    path.write_text(mutate_json(gzip.decompress(packed.read_bytes()), rng))
    with suppress(mr.InputError), np.errstate(all="ignore"):
        assert np.isin(apply_model(path), [0, *mr.load_model(path).labels]).all()


@settings(max_examples=EXAMPLE_COUNT // 2)
@with_random_seed
def test_corrupted_file_is_refused_or_gives_same_labels(
    studies, tmp_path_factory, seed
):
    rng, study = np.random.default_rng(seed), tmp_path_factory.mktemp("study")
    original = studies / ("3", "tissues")[seed % 2]
    shutil.copytree(original, study, dirs_exist_ok=True)
    patterns = ("*.nii.gz", "*.npz", "model.json", "result.json")
    files = sorted(path for kind in patterns for path in (study / "result").rglob(kind))
    path, other = (files[i] for i in rng.integers(len(files), size=2))
    data, mutation = bytearray(path.read_bytes()), rng.integers(5)
    if mutation == 0:
        data = data[: rng.integers(len(data))]
    elif mutation == 1:
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
    else:
        data = other.read_bytes()
    path.unlink()
    if mutation < 4:
        path.write_bytes(data)
    # Another valid image under this name is an edit made in another program.
    is_edit = (
        path.name == "labels.nii.gz" and mutation in (2, 3) and other.suffix == ".gz"
    )
    assert_refused_or_equal(study, rng, read_labels(study if is_edit else original))


@pytest.mark.parametrize("target", ["affine", "drawing"])
def test_damage_that_changes_recomputed_labels_is_refused(studies, tmp_path, target):
    shutil.copytree(studies / "3", tmp_path, dirs_exist_ok=True)
    directory = tmp_path / "result"
    document = json.loads((directory / "result.json").read_text())
    if target == "affine":
        document["result"]["affine"][0][3] += 20
        (directory / "result.json").write_text(json.dumps(document))
    else:
        drawings = directory / "drawings"
        shutil.copy(
            drawings / "unedited mask.nii.gz", drawings / "step 3 labels.nii.gz"
        )
    with pytest.raises(mr.InputError, match="is damaged"):
        mr.load_result(directory)
