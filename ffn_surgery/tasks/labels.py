"""Read a data set's labels as a model's classes, or as numbers."""

import math
import re
from contextlib import suppress
from typing import Any

from ffn_surgery.errors import SurgeryError

# How R, pandas and spreadsheets mark a missing value. GLUE and SNLI have marks of their own.
_MISSING = "na", "n/a", "#n/a", "nan", "null", "-"
_NO_CLASS = (*_MISSING, "-1", "-100")


def class_index(value: Any, config: Any) -> int | None:
    """By name where the model knows the name, in any letter case; otherwise by number."""
    names = {str(name).lower(): int(index) for index, name in config.id2label.items()}
    text = str(int(value) if isinstance(value, int) else value).strip().lower()
    for spelling in (getattr(value, "name", text).lower(), text):
        if spelling in names:
            return names[spelling]
    if text in _NO_CLASS:
        return None
    with suppress(SurgeryError):
        if (index := number(text)) is not None and index in names.values():
            return int(index)
    raise SurgeryError(
        f"The label {value!r} is not one of the model's: {', '.join(list(names)[:8])}.",
        f"Use those names, or numbers from 0 to {len(config.id2label) - 1}.",
    )


def number(value: Any) -> float | None:
    """A decimal comma is read, unless it could be marking thousands."""
    text = str(int(value) if isinstance(value, int) else value).strip()
    if text.lower() in _MISSING:
        return None
    with suppress(ValueError):
        ambiguous = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
        if not ambiguous and math.isfinite(parsed := float(text.replace(",", "."))):
            return parsed
    raise SurgeryError(
        f"The label {value!r} is not a plain number.",
        "Write scores with a decimal point and no thousands separator.",
    )
