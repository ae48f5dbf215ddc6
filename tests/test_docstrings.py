"""Every public name is in the API page, and has an example that runs."""

import contextlib
import doctest
import inspect
import io
import pkgutil
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import napari_mrclust as mr

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
LISTED = {
    path.rpartition(".")[2]: pkgutil.resolve_name(path)
    for path in re.findall(r"^::: (\S+)", PAGE, re.M)
}


def parse_examples(documented):
    return doctest.DocTestParser().get_examples(documented.__doc__ or "")


def iter_documented_objects():
    for name, documented in LISTED.items():
        yield pytest.param(documented, id=name)
        members = inspect.getmembers(documented) if inspect.isclass(documented) else ()
        for key, member in members:
            is_documentable = inspect.isroutine(member) or inspect.isdatadescriptor(
                member
            )
            if is_documentable and not key.startswith("_") and parse_examples(member):
                yield pytest.param(member, id=f"{name}.{key}")


@pytest.fixture(scope="module")
def files(head_directory, tmp_path_factory):
    """The folder that the API page says its examples run in."""
    directory = shutil.copytree(head_directory, tmp_path_factory.mktemp("api") / "here")
    for subject in ("p1", "p2"):
        (directory / "study" / subject).mkdir(parents=True)
        for name in ("t1", "t2", "brain"):
            shutil.copy(directory / f"{name}.nii.gz", directory / "study" / subject)
    return directory


def test_api_page_lists_every_public_name():
    assert [n for n in dir(mr) if LISTED.get(n) is not getattr(mr, n)] == []


@pytest.mark.parametrize("documented", list(iter_documented_objects()))
def test_docstring_example_runs(documented, files, tmp_path, monkeypatch, plugins):
    assert parse_examples(documented), "A public name needs an example."
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))
    volume = mr.load("t1.nii.gz", "t2.nii.gz")
    result = mr.cluster(volume, "kmeans", mask="brain.nii.gz")
    names = {"mr": mr, "np": np, "volume": volume, "result": result}
    code = "".join(example.source for example in parse_examples(documented))
    if re.search(r"\b(viewer|session)\b", code):
        from napari.components import ViewerModel

        names["viewer"] = ViewerModel()
        names["session"] = mr.show(result, names["viewer"])
    if '("cohort")' in code:
        mr.batch("study", "kmeans", "cohort", mask="brain.nii.gz", jobs=1)

    # Unlike doctest, an example may leave out a table that it would print.
    for example in parse_examples(documented):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example.source, "<example>", "single"), names)
        if example.want:
            assert printed.getvalue() == example.want
