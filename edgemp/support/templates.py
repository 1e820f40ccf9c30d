"""Fill the templates of generated code."""

from functools import cache

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from edgemp.support.assets import asset_folder


def render(template: str, /, **values: object) -> str:
    """Nothing is escaped, so the caller must check any text that came from a user."""
    return _environment().get_template(template).render(values)


def render_text(text: str, /, **values: object) -> str:
    """Do the same for a template that is not a file."""
    return _compiled(text).render(values) if "{%" in text or "{{" in text else text


@cache
def _compiled(text: str) -> Template:
    return _environment().from_string(text)


@cache
def _environment() -> Environment:
    return Environment(
        loader=FileSystemLoader(asset_folder("codegen")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
