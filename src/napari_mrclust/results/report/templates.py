"""Render the Jinja templates of the HTML reports."""

from functools import cache
from typing import Any

import jinja2

from ...io.tables import format_cell

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters["readable"] = format_cell
_compile_template = cache(_ENVIRONMENT.from_string)
"""Cached, because compiling takes longer than rendering one subject."""


def render_template(template: str, **values: Any) -> str:
    """Render the source `template`, which may import from ``parts.html.jinja``.

    All `values` are HTML-escaped.
    """
    return _compile_template(template).render(**values)
