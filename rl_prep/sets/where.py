"""The tests of --where, such as `max(next.success) == 1`. They are parsed, and never evaluated."""

import operator
import re
from contextlib import suppress
from math import isnan, prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.streams import Stream
from rl_prep.sets.facts import REDUCTIONS, reduced, returns, rounding

_OPERATORS = {"==": operator.eq, "=": operator.eq, "!=": operator.ne, "<=": operator.le, ">=": operator.ge}
_OPERATORS |= {"<": operator.lt, ">": operator.gt}
_TEST = re.compile(
    r"\s*(?P<fact>\w+)\s*(?:\(\s*(?P<column>.+?)\s*\))?\s*(?P<operator>[=!<>]=|[=<>])\s*(?P<value>\S.*?)\s*", re.DOTALL
)
_FORM = (
    f"A test is FACT OP VALUE, such as 'return > 0' or 'max(success) == 1'. A fact is length, return, terminal, or one "
    f"of {listing(REDUCTIONS)} of a column. Give each test its own --where."
)


def _unquoted(text: str) -> str | None:
    quoted = re.fullmatch(r'"([^"]*)"|\'([^\']*)\'', text)
    return quoted[quoted.lastindex or 0] if quoted else None


def _column(chosen: EpisodeSet, how: str, text: str) -> tuple[Stream, int | None]:
    """The column, and the component where the text is like state[3]."""
    text = _unquoted(text) or text
    indexed = None if text in chosen.columns else re.fullmatch(r"(.+)\[(\d{1,9})\]", text)
    column = chosen.columns[chosen.find(indexed[1] if indexed else text, "--where")]
    size, component = prod(column.shape), int(indexed[2]) if indexed else None
    if component is not None and component >= size:
        raise OptionError(
            f"{column.name!r} has {count(size, 'value')} a row, so there is no {text}. They count from 0."
        )
    if component is None and size > 1 and how in ("first", "last"):
        raise OptionError(f"{column.name!r} has {size} values a row. Name one, as in {how}({column.name}[0]).")
    return column, component


def _facts(chosen: EpisodeSet, test: re.Match[str]) -> tuple[Array, Array | float, Stream | None]:
    """Each episode's fact, how far rounding may have moved it, and the column that the test names."""
    fact, episodes = test["fact"].lower(), chosen.episodes
    if test["column"] and fact in REDUCTIONS:
        column, component = _column(chosen, fact, test["column"])
        return reduced(episodes, column, fact, component), rounding(episodes, column, fact, component), column
    if not test["column"] and fact in ("length", "terminal"):
        return episodes.lengths if fact == "length" else episodes.terminal, 0, None
    if test["column"] or fact != "return":
        raise OptionError(f"--where {test[0]!r} names no fact. {_FORM}")
    if (found := returns(chosen)) is None:
        raise OptionError(f"--where {test[0]!r} needs rewards, and the store has none. Use sum(COLUMN).")
    return found, rounding(episodes, chosen.columns[chosen.roles["reward"]], "sum"), None


def _codes(test: re.Match[str], column: Stream, text: str) -> list[int]:
    if not column.texts or test["fact"].lower() in ("sum", "mean") or test["operator"][0] in "<>":
        raise OptionError(f"--where {test[0]!r} compares with text, which takes == or != and a column of text.")
    if text not in column.texts:
        raise OptionError(f"{column.name!r} has no text {text!r}. It has: {listing(map(repr, column.texts), 20)}.")
    return [code for code, own in enumerate(column.texts) if own == text]


def _number(test: re.Match[str]) -> float:
    word = {"true": "1", "false": "0"}.get(test["value"].lower(), test["value"])
    for kind in (int, float):
        with suppress(ValueError):
            if not isnan(value := kind(word)):
                return value
    raise OptionError(f"--where {test[0]!r} does not end in a number, true, false or quoted text. {_FORM}")


def holds(chosen: EpisodeSet, text: str) -> Array:
    """For each episode, whether it passes the test. One whose fact is NaN, or that has no real row, never does."""
    if not (test := _TEST.fullmatch(text)):
        raise OptionError(f"Cannot read --where {text!r}. {_FORM}")
    (facts, slack, column), quoted = _facts(chosen, test), _unquoted(test["value"])
    if quoted is not None and column is not None:
        passed = np.isin(facts, _codes(test, column, quoted), invert=test["operator"] == "!=")
    else:
        # A Python number takes the column's own precision, in which a reward of 0.1 equals 0.1.
        values, number = np.asarray(facts), _number(test)
        if np.any(slack):
            values = np.where(np.isclose(values, number, rtol=0, atol=slack), number, values)
        passed = _OPERATORS[test["operator"]](values, number)
    return np.asarray(passed & ~np.ma.getmaskarray(facts) & ~np.isnan(np.asarray(facts)))
