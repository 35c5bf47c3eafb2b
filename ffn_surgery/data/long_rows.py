"""Short rows leave a model's later positions unseen, so some are run together into long ones."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice

import numpy as np

from ffn_surgery.data.files import Row
from ffn_surgery.data.media import Unusable, decode_audio, is_media
from ffn_surgery.recipe import RECIPE

# Under this key, a joined row has the rows that it was made of.
PARTS = "\0parts"

_MOST_CLIPS = 60


def _joined_text(run: Sequence[Row], column: str) -> str | None:
    texts = [row.get(column) for row in run]
    whole = all(isinstance(text, str) and text.strip() for text in texts)
    return " ".join(str(text).strip() for text in texts) if whole else None


def long_texts(
    rows: Iterable[Row], inputs: Sequence[str], target: str | None, rows_each: int
) -> Iterator[Row]:
    usable = (row for row in rows if all(_joined_text([row], column) for column in inputs))
    while len(run := list(islice(usable, rows_each))) > 1:
        columns = filter(None, (*inputs, target))
        yield {column: _joined_text(run, column) for column in columns} | {PARTS: run}


def long_clips(
    rows: Iterable[Row], column: str, target: str | None, rate: int, seconds: float, seed: int
) -> Iterator[Row]:
    """Clips end to end for up to `seconds`. They come round again at other places and speeds."""
    rng, endless = random.Random(seed), cycle(rows)
    while True:
        speed, run, clips = rng.choice(RECIPE.clip_speeds), [], []
        room = rng.uniform(0.6, 1) * seconds * rate * speed
        for row in islice(endless, _MOST_CLIPS):
            with suppress(Unusable):
                if not is_media(row.get(column)):
                    continue
                samples, _ = decode_audio(row[column], rate, seconds)
                if (room := room - len(samples)) < 0:
                    break
                run.append(row)
                clips.append(samples)
        if len(run) < 2:
            return
        joined = {"array": np.concatenate(clips), "sampling_rate": round(rate * speed)}
        yield {column: joined, PARTS: run} | ({target: _joined_text(run, target)} if target else {})
