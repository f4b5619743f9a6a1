"""Renders the files in `templates/`."""

import functools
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
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.filters["text"] = _markdown_text
    return environment


def _markdown_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(str(value).split()))


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
