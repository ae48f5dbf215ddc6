"""Read and write records, such as models, as versioned JSON documents."""

import json
import pkgutil
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from ... import __version__, brain, edits, model
from ...algorithms import methods
from ...core.aliases import PathLike
from ...core.errors import InputError
from ...core.limits import MAX_HEADER_BYTES
from ...core.records import Record, from_json, to_json
from ...io.atomic import write_text
from ...io.writing import recover_directory
from ...model.model import Model
from ...preprocess import stages
from .migration import (
    migrate_model_from_1,
    migrate_result_from_1,
    migrate_result_from_2,
)

FORMAT_VERSION = 3


def write_document(path: Path, content: Record) -> None:
    """Write `content` to `path` under the key of its kind, with the format version."""
    document: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "written_by": f"napari-mrclust {__version__}",
        content.kind: content,
    }
    if isinstance(content, Model):  # a corrupted number would pass validation
        document["digest"] = _hash_json(json.loads(to_json(content)))
    write_text(path, to_json(document) + "\n")


def read_document[Content: Record](path: Path, expected: type[Content]) -> Content:
    """Read and migrate a record of type `expected`. No file content is executed."""
    if not path.is_file():
        raise InputError(f"'{path}' does not exist.")
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise InputError(f"'{path}' is too large to be a {expected.kind} file.")
    _import_record_types()
    try:
        text = path.read_bytes()
        document = json.loads(text)
        version = document["format_version"]
        is_newer = version > FORMAT_VERSION
        is_intact = "digest" not in document or (
            document["digest"] == _hash_json(document[expected.kind])
        )
        if version == 1:
            document = _migrate_document_from_1(document, expected.kind, path)
        if version in (1, 2):
            if expected.kind == "result":
                document["result"] = migrate_result_from_2(document["result"])
            text = json.dumps(document).encode()
        is_supported = version in range(1, FORMAT_VERSION + 1)
        content = from_json(text)[expected.kind] if is_supported else None
        to_json(content)  # raises if a dict without a kind replaced a record
    except (
        ValueError,
        ArithmeticError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        cause = f" ({str(error).rstrip('.')})" if isinstance(error, ValueError) else ""
        raise InputError(
            f"'{path}' is damaged or not a {expected.kind} file{cause}."
        ) from error
    if is_newer:
        raise InputError(
            f"'{path}' has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade napari-mrclust."
        )
    if not isinstance(content, expected):
        raise InputError(f"'{path}' is damaged or not a {expected.kind} file.")
    if not is_intact:
        raise InputError(
            f"'{path}' is damaged: its content does not match its digest. If it was "
            'edited on purpose, remove its "digest" key.'
        )
    return content


def load_model(path: PathLike) -> Model:
    """Read a ``model.json``, or the one in a result's directory.

    Examples
    --------
    >>> result.save("out")
    >>> mr.load_model("out").channels
    ('t1', 't2')
    """
    path = Path(path).expanduser()
    recover_directory(path if path.is_dir() else path.parent)
    return read_document(path / "model.json" if path.is_dir() else path, Model)


def _hash_json(value: object) -> str:
    """Hash parsed JSON, so that whitespace and key order do not matter."""
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _migrate_document_from_1(document: Any, kind: str, path: Path) -> dict[str, Any]:
    """Convert the format 1 `document` that was read from `path` to format 2."""
    if kind == Model.kind:
        return {kind: migrate_model_from_1(document[kind])}
    model_path = path.with_name("model.json")
    if not model_path.is_file() or model_path.stat().st_size > MAX_HEADER_BYTES:
        raise ValueError(
            "a format 1 result needs the model.json that was saved with it"
        )
    old_model = json.loads(model_path.read_bytes())[Model.kind]
    return {kind: migrate_result_from_1(document[kind], old_model)}


def _import_record_types() -> None:
    """Import every module that defines a `Record`, which registers its kind."""
    methods()
    for package in (stages, model, edits, brain):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
