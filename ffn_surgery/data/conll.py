"""CoNLL's layout: a word and its tag on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from ffn_surgery.data.columns import is_usual_name
from ffn_surgery.data.lines import first_rows, lines
from ffn_surgery.errors import SurgeryError

_ENTITY_TAG = re.compile(r"O|[BIESLU][-_]\S+")
# ASCII with no small letters, such as NOUN, PRP$ or 3.
_OTHER_TAG = re.compile(r"[!-`{-~]+")
_COMMENT = re.compile(r"-DOCSTART-|# \w[\w .]*[=:]|# id\b")
_FIELD = re.compile(r"[^ \t\n]+")


def is_conll(path: Path) -> bool:
    head = [fields for _, fields in first_rows(_fields(path))]
    words = list(filter(None, head))
    tags = [fields[-1] for fields in words if len(fields) == len(words[0]) > 1]
    if len(tags) <= 0.9 * len(words):
        return False
    if "O" in tags and sum(map(bool, map(_ENTITY_TAG.fullmatch, tags))) > 0.9 * len(tags):
        return True
    # Parts of speech, say. Words with a class each have no gaps between them.
    has_gaps = 1 < head.count([]) < len(words) / 2
    has_words = any(word.islower() for fields in words for word in fields[:2])
    return has_gaps and has_words and all(map(_OTHER_TAG.fullmatch, tags))


def conll_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The tag is the last field. The word is the first, or the second after a running number."""
    width = 0
    for filled, group in groupby(_fields(path), lambda line: bool(line[1])):
        if not filled:
            continue
        sentence = []
        for number, fields in group:
            if len(fields) != (width := width or len(fields)):
                raise SurgeryError(
                    f"Line {number} of {path} has {len(fields)} fields, and the first has {width}.",
                    "In CoNLL's layout, give each line one word and the same number of tags.",
                )
            sentence.append(fields)
        is_numbered = width > 2 and all(fields[0].isdigit() for fields in sentence)
        words = [fields[is_numbered] for fields in sentence]
        yield {"text": " ".join(words), "tokens": words, "tags": [each[-1] for each in sentence]}


def _fields(path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines(path), 1):
        fields = _FIELD.findall(line)
        is_header = number == 1 and fields and is_usual_name(fields[-1])
        if not (is_header or _COMMENT.match(line)):
            yield number, fields
