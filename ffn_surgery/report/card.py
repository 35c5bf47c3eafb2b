"""README.md: the model card, in the Hub's format."""

import re

from huggingface_hub import ModelCardData

from ffn_surgery.report.chart import Chart
from ffn_surgery.report.outline import Code, Heading, Part, is_sentence_model, outline, title
from ffn_surgery.report.schema import Report
from ffn_surgery.report.tables import Table, Verbatim

CARD_NAME = "README.md"


def card(report: Report) -> str:
    origin = report.origin
    header = ModelCardData(
        base_model=origin.name or report.stages[0].options.get("base_model"),
        library_name="sentence-transformers" if is_sentence_model(report) else "transformers",
        tags=["ffn-surgery", *([] if report.is_control else [report.plan.sites[0].gate])],
        **origin.card,  # type: ignore[arg-type]
    )
    parts = f"# {_escaped(title(report))}", *map(_markdown, outline(report))
    return f"---\n{header.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n"


def _markdown(part: Part) -> str:
    if isinstance(part, Heading):
        return f"## {_escaped(part.text)}"
    if isinstance(part, Code):
        fence = _fence(part.text, 3)
        return f"{fence}{part.language}\n{part.text}\n{fence}"
    if isinstance(part, Table):
        sides = ["---" if index < part.words else "--:" for index in range(len(part.headings))]
        headings, *rows = ([*map(_cell, row)] for row in (part.headings, *part.rows))
        return "\n".join(f"| {' | '.join(row)} |" for row in (headings, sides, *rows))
    return _markdown(part.table) if isinstance(part, Chart) else _escaped(part)


def _cell(text: str) -> str:
    if not (isinstance(text, Verbatim) and text.strip()):
        return _escaped(text)
    # Only in a code span is an address not made a link.
    fence, line = _fence(text, 1), "↵".join(text.strip(" ").splitlines()).replace("|", r"\|")
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<|&#~$@]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", " ".join(text.split()))


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
