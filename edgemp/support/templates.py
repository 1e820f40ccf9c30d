"""Fill the templates in codegen/."""

from functools import cache

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape

from edgemp.support.assets import asset_folder


def render(template: str, /, **values: object) -> str:
    """Values are escaped in `.html.j2` templates. In all others the caller answers for them."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    return Environment(
        loader=FileSystemLoader(asset_folder("codegen")),
        autoescape=select_autoescape(["html.j2"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
