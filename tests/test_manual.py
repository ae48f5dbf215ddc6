"""The examples, and the Python in the README and the docs, run as written."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import napari_mrclust as mr

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]


def extract_python_blocks(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M
    )


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if extract_python_blocks(p) and p.stem != "CONTRIBUTING"],
    ids=lambda p: p.stem,
)
def test_a_page_runs(page, head_directory, tmp_path, monkeypatch, plugins):
    monkeypatch.chdir(shutil.copytree(head_directory, tmp_path / "here"))
    names = {}
    for block in extract_python_blocks(page):
        exec(compile(block, str(page), "exec"), names)
    assert "mr" in names


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("headless", "Saved in"),
        ("review_worst_slices", "Flagged"),
        ("flip_between_runs", "voxels differ"),
    ],
)
def test_an_example_runs(name, printed, tmp_path):
    env = {k: v for k, v in os.environ.items() if k != "DISPLAY" or name != "headless"}
    code = f"import runpy; runpy.run_path({str(ROOT / 'examples' / f'{name}.py')!r})"
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert printed in process.stdout
    assert "Traceback" not in process.stderr


def test_the_method_in_the_contributing_guide_needs_only_its_file(head_files, tmp_path):
    (tmp_path / "quantiles.py").write_text(
        extract_python_blocks(ROOT / "CONTRIBUTING.md")[0]
    )
    code = (
        "import sys, napari_mrclust.algorithms as a;"
        "a.__path__.append(sys.argv.pop(1));"
        "from napari_mrclust.cli.main import main; main()"
    )
    arguments = [
        "run",
        "quantiles",
        *head_files,
        "-o",
        tmp_path / "out",
        "--n-clusters",
        "4",
    ]
    subprocess.run([sys.executable, "-c", code, tmp_path, *arguments], check=True)
    assert mr.load(tmp_path / "out" / "labels.nii.gz")["labels"].max() == 4


def test_every_method_has_a_page():
    assert {page.stem for page in (ROOT / "docs" / "methods").glob("*.md")} == set(
        mr.methods()
    )


def iter_string_literals(source):
    """The strings of a source file, with … for each value that is filled in."""
    tree = ast.parse(source.read_text(encoding="utf-8"))
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(
                part.value if isinstance(part, ast.Constant) else "…"
                for part in node.values
            )
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_every_quoted_message_is_in_the_source():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    cells = set(re.findall(r"^\| (.+?) \|", page, re.M)) - {"Message", "---"}
    sources = Path(mr.__file__).parent.rglob("*.py")
    source_strings = "\n".join(
        text for source in sources for text in iter_string_literals(source)
    )
    assert cells
    assert [cell for cell in cells if cell.strip("*") not in source_strings] == []


def test_every_method_is_in_the_glossary_and_among_the_choices():
    for page in ("glossary.md", "choosing.md"):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        assert set(re.findall(r"\(methods/(\w+)\.md\)", text)) == set(mr.methods())


def test_every_page_is_in_the_navigation():
    site = (ROOT / "zensical.toml").read_text(encoding="utf-8")
    docs = ROOT / "docs"
    pages = {page.relative_to(docs).as_posix() for page in docs.rglob("*.md")}
    assert set(re.findall(r'"([\w/-]+\.md)"', site)) == pages
