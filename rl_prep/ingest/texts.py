"""Columns of text. They are arrays of objects, in which equal rows can share one string however long it is."""

import re
from collections.abc import Collection

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.sources.files.dtypes import is_declared_text

MOST_TEXTS = 10_000
_MOST_TASKS = 1_000_000  # in the largest robot sets, nearly every episode has an instruction of its own
_MOST_CHARACTERS = 20_000_000  # of a column's different texts together, since the manifest holds them
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)


def is_text(values: Array) -> bool:
    return bool(values.dtype == object)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def as_text(values: Array) -> Array | None:
    """With "" for null. None where something else is among the texts."""
    if is_declared_text(values):
        return np.array([value or "" for value in values.tolist()], values.dtype)
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    texts = ["" if value is None else value for value in values.tolist()]
    return np.array(texts, object) if all(isinstance(text, str) for text in texts) else None


def as_codes(values: Array) -> tuple[list[str], Array]:
    """The different texts in order, and each row's place among them."""
    texts = values.tolist()
    places = {word: place for place, word in enumerate(sorted(set(texts)))}
    return list(places), np.fromiter(map(places.__getitem__, texts), np.int32, len(texts))


def text_or_numbers(values: Array) -> Array | None:
    """Numbers that were saved as text are numbers. None where a few words among them would turn all into codes."""
    if is_declared_text(values):
        return values
    words, codes = as_codes(values)
    filled = [word for word in words if word]
    numeric = sum(map(is_number, filled))
    if filled and numeric == len(filled):
        return np.array([float(word or "nan") for word in words])[codes]
    return None if 2 * numeric > len(filled) else values


def too_much_text(words: Collection[str], column: str = "") -> str | None:
    """The reason why these different texts cannot be kept as codes, if there is one."""
    if len(words) > (most := _MOST_TASKS if column == "task_index" else MOST_TEXTS):
        return f"it has more than {most:,} different texts"
    if sum(map(len, words)) > _MOST_CHARACTERS:
        return f"its different texts have more than {_MOST_CHARACTERS:,} characters"
    return None
