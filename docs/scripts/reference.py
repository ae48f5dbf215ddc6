"""Write the parameter tables and the command reference from the code.

With --check, fail instead if the pages are out of date.
"""

import contextlib
import io
import re
import sys
from pathlib import Path

import napari_mrclust as mr
from napari_mrclust.cli.main import COMMANDS, main
from napari_mrclust.core.parameters import parameters

DOCS = Path(__file__).parents[1]
GENERATED_BLOCK = re.compile(
    r"<!-- (parameters: \w+|commands) -->\n(?:.*?<!-- end -->\n)?", re.S
)
SUBCOMMANDS = {
    "run": ["kmeans"],
    "batch": ["kmeans", "tissues", "apply"],
    "recognize": ["build", "query"],
}
BOUND_WORDS = {"gt": "above", "ge": "from", "lt": "below", "le": "to"}


def format_parameter_table(name):
    lines = ["| Parameter | Default | Allowed | Meaning |", "| --- | --- | --- | --- |"]
    for p in parameters(mr.methods()[name]):
        bounds = [(word, getattr(p.bounds, key)) for key, word in BOUND_WORDS.items()]
        allowed = " ".join(f"{word} {v:g}" for word, v in bounds if v is not None)
        allowed = allowed or ", ".join(f"`{choice}`" for choice in p.choices)
        default = f"{p.default:g}" if p.type is float else p.default
        lines.append(f"| `{p.name}` | `{default}` | {allowed} | {p.help.text} |")
    return "\n".join(lines)


def format_command_help():
    pages = []
    for name in COMMANDS:
        for arguments in [
            [name],
            *([name, subcommand] for subcommand in SUBCOMMANDS.get(name, ())),
        ]:
            with (
                contextlib.redirect_stdout(io.StringIO()) as text,
                contextlib.suppress(SystemExit),
            ):
                main([*arguments, "--help"], width=88)
            pages.append(
                f"## mrclust {' '.join(arguments)}\n\n```text\n{text.getvalue()}```"
            )
    return "\n\n".join(pages)


def render_block(match):
    marker = match[1]
    body = (
        format_command_help()
        if marker == "commands"
        else format_parameter_table(marker.split()[1])
    )
    return f"<!-- {marker} -->\n\n{body}\n\n<!-- end -->\n"


if __name__ == "__main__":
    for page in sorted(DOCS.rglob("*.md")):
        old = page.read_text(encoding="utf-8")
        if (new := GENERATED_BLOCK.sub(render_block, old)) != old:
            if "--check" in sys.argv:
                sys.exit(f"{page} is out of date: run python docs/scripts/reference.py")
            page.write_text(new, encoding="utf-8")
