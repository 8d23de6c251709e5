"""Turn a template into one self-contained page."""

from functools import cache
from html import escape
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from forelens.escaping import printable
from forelens.report.content import wording
from forelens.scoring.verdicts.wording import counted
from forelens.study import FORESIGHT_LAGS, TOP_K


def render(template: str, **context: Any) -> str:
    return _environment().get_template(f"templates/{template}").render(context)


def notebook_frame(page: str) -> str:
    """`page` in a frame, where its styles and scripts can't touch the notebook's."""
    # Without a base, a link to a section would load the notebook inside the frame.
    page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)
    return (
        f'<iframe srcdoc="{escape(page)}" sandbox="allow-scripts" title="forelens" '
        'style="width: 100%; height: 820px; border: 0"></iframe>'
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("forelens.report.pages", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_inert,
    )
    environment.globals |= {
        "wording": wording,
        "counted": counted,
        "LAGS": FORESIGHT_LAGS,
        "TOP_K": TOP_K,
    }
    return environment


def _inert(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
