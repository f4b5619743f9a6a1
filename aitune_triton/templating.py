"""Renders the files in `templates/`."""

import functools
import html
import json
import re
from pathlib import Path
from typing import Any

import jinja2


@functools.cache
def _environment() -> jinja2.Environment:
    package = Path(__file__).parent
    # A wheel has the templates inside the package; a checkout has them beside it.
    folder = package / "templates" if (package / "templates").is_dir() else package.parent / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(("html.j2", "xml.j2")),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.filters["text"] = _markdown_text
    # XML has no way to write these, and a server's log may hold them.
    environment.filters["printable"] = functools.partial(re.sub, r"[\x00-\x08\x0b-\x1f\ufffe\uffff]", "?")
    return environment


def _markdown_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
