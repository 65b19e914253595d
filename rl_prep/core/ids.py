"""Lists of episode ids, such as 0-9,20."""

import re
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import whole
from rl_prep.core.ranges import spans

Ids = str | int | Iterable[int]


def parse_ids(value: Any) -> str:
    if not isinstance(value, str):
        value = value.tolist() if hasattr(value, "tolist") else value
        items = value if isinstance(value, Iterable) else [value]
        value = ",".join(str(whole("An episode id", item)) for item in items)
    if not re.fullmatch(r"(\d+(-\d+)?,)+", value.replace(" ", "") + ","):
        raise ValueError(value)
    return str(value.replace(" ", ""))


def parse_optional_ids(value: Any) -> str:
    """An empty list, such as the episodes of no findings, names nothing."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return "" if isinstance(value, Sized) and not len(value) else parse_ids(value)


def id_ranges(text: str) -> list[tuple[int, int]]:
    spans = [item.split("-") for item in text.split(",")]
    return [(int(span[0]), int(span[-1])) for span in spans]


def ids_text(ids: Iterable[int]) -> str:
    """The shortest list that `parse_ids` reads as these ids."""
    ordered = np.unique(np.fromiter(ids, np.int64))
    runs = ((ordered[start], ordered[stop - 1]) for start, stop in spans(np.diff(ordered) != 1)) if len(ordered) else ()
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def among(ids: Array, text: str, flag: str, strict: bool = True) -> Array:
    """Which of `ids` the list names. A range may have holes, but must not be empty."""
    order = np.argsort(ids)
    named, ordered = np.zeros(len(ids), bool), ids[order]
    for first, last in id_ranges(text):
        start, stop = ordered.searchsorted(min(first, 2**63 - 1)), ordered.searchsorted(min(last, 2**63 - 1), "right")
        if strict and start >= stop:
            asked = first if first == last else f"{first}-{last}"
            raise OptionError(f"There is no episode {asked}. Give {flag} some of: {listing(ordered, 20)}.")
        named[order[start:stop]] = True
    return named
