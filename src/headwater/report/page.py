"""Render a page with users' text escaped."""

import platform
from importlib.metadata import version
from typing import Any

import jinja2

from headwater.core.media import image as image
from headwater.core.media import image_if_small as image_if_small
from headwater.core.media import images as images
from headwater.core.media import sound as sound
from headwater.core.result import VERDICT_COLOURS
from headwater.core.text import printable
from headwater.core.version import __version__


def render(template: str, libraries: tuple[str, ...], **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("headwater.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    versions = {"headwater": __version__, "Python": platform.python_version()}
    versions |= {name: version(name) for name in ("numpy", "scipy", "numba", *libraries)}
    page = environment.get_template(template)
    return printable(page.render(versions=versions, colours=VERDICT_COLOURS, **values))
