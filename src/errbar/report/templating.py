"""The template environment that the HTML pages share."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_template(template_name: str, **variables: Any) -> str:
    """Render a file of templates/, escaping all text. Its macros can read `variables` too."""
    environment = Environment(
        loader=PackageLoader("errbar.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(variables)
    return environment.get_template(template_name).render()
