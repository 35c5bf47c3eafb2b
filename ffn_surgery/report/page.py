"""report.html: one page that needs no other file, no script and no network."""

from functools import cache

import jinja2

from ffn_surgery.report.outline import outline, title
from ffn_surgery.report.schema import Report

PAGE_NAME = "report.html"


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ffn_surgery", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda part: type(part).__name__
    return environment.get_template("page.html.jinja")


def page(report: Report) -> str:
    return _template().render(title=title(report), parts=outline(report))
