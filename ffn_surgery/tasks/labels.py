"""Read a data set's labels as a model's classes, or as numbers."""

import math
import re
from typing import Any

from ffn_surgery.errors import SurgeryError

# GLUE and SNLI mark a row without a label so.
_NO_LABEL = "-1", "-100", "-"


def class_index(value: Any, config: Any) -> int | None:
    """By name where the model knows the name, in any letter case; otherwise by number."""
    names = {str(name).lower(): int(index) for index, name in config.id2label.items()}
    text = str(int(value) if isinstance(value, int) else value).strip().lower()
    for spelling in (getattr(value, "name", text).lower(), text):
        if spelling in names:
            return names[spelling]
    if text in _NO_LABEL:
        return None
    if (
        re.fullmatch(r"\d+([.,]0*)?", text)
        and (index := int(re.split("[.,]", text)[0])) in names.values()
    ):
        return index
    raise SurgeryError(
        f"The label {value!r} is not one of the model's: {', '.join(list(names)[:8])}.",
        f"Use those names, or numbers from 0 to {len(config.id2label) - 1}.",
    )


def number(value: Any) -> float:
    """A decimal comma is read, unless it could be marking thousands."""
    text = str(int(value) if isinstance(value, int) else value).strip()
    try:
        ambiguous = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
        if not ambiguous and math.isfinite(parsed := float(text.replace(",", "."))):
            return parsed
    except ValueError:
        pass
    raise SurgeryError(
        f"The label {value!r} is not a plain number.",
        "Write scores with a decimal point and no thousands separator.",
    )
