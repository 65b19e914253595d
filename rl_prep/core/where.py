"""Tests of episodes, such as `max(next.success) == 1`, and of rows, such as `advantage > 0`. None is ever run."""

import operator
import re
from contextlib import suppress
from math import isnan, prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError
from rl_prep.core.facts import REDUCTIONS, reduced, returns, rounding
from rl_prep.core.messages import count, listing
from rl_prep.core.streams import Stream

_OPERATORS = {"==": operator.eq, "=": operator.eq, "!=": operator.ne, "<=": operator.le, ">=": operator.ge}
_OPERATORS |= {"<": operator.lt, ">": operator.gt}
_COMPARISON = r"\s*(?P<operator>[=!<>]=|[=<>])\s*(?P<value>\S.*?)\s*"


def _unquoted(text: str) -> str | None:
    quoted = re.fullmatch(r'"([^"]*)"|\'([^\']*)\'', text)
    return quoted[quoted.lastindex or 0] if quoted else None


class _Test:
    """SUBJECT OP VALUE, as given to the option `flag`."""

    def __init__(self, chosen: EpisodeSet, text: str, flag: str, subject: str, form: str) -> None:
        self._set, self._flag, self.label, self._form = chosen, flag, f"{flag} {text!r}", form
        if not (parts := re.fullmatch(rf"\s*{subject}{_COMPARISON}", text, re.DOTALL)):
            raise OptionError(f"Cannot read {self.label}. {form}")
        self._parts = parts

    def _column(self, spelling: str | None) -> tuple[Stream, int | None]:
        """The column, and the component where the text is like state[3]. With a `spelling`, one must be named."""
        text = _unquoted(self._parts["column"]) or self._parts["column"]
        indexed = None if text in self._set.columns else re.fullmatch(r"(.+)\[(\d{1,9})\]", text)
        column = self._set.columns[self._set.find(indexed[1] if indexed else text, self._flag)]
        size, component = prod(column.shape), int(indexed[2]) if indexed else None
        if component is not None and component >= size:
            raise OptionError(
                f"{column.name!r} has {count(size, 'value')} a row, so there is no {text}. They count from 0."
            )
        if component is None and size > 1 and spelling:
            named = spelling.format(f"{column.name}[0]")
            raise OptionError(f"{column.name!r} has {size} values a row. Name one, as in {named}.")
        return column, component

    def _codes(self, column: Stream, text: str, is_amount: bool) -> list[int]:
        if not column.texts or is_amount or self._parts["operator"][0] in "<>":
            raise OptionError(f"{self.label} compares with text, which takes == or != and a column of text.")
        if text not in column.texts:
            known = listing(map(repr, column.texts), 20)
            raise OptionError(f"{column.name!r} has no text {text!r}. It has: {known}.")
        return [code for code, own in enumerate(column.texts) if own == text]

    def _number(self) -> float:
        word = {"true": "1", "false": "0"}.get(self._parts["value"].lower(), self._parts["value"])
        for kind in (int, float):
            with suppress(ValueError):
                if not isnan(value := kind(word)):
                    return value
        raise OptionError(f"{self.label} does not end in a number, true, false or quoted text. {self._form}")

    def _compare(
        self, values: Array, column: Stream | None, slack: Array | float = 0, is_amount: bool = False
    ) -> Array:
        """NaN passes no test. `slack` is how far rounding may have moved the values."""
        if (quoted := _unquoted(self._parts["value"])) is not None and column is not None:
            return np.isin(values, self._codes(column, quoted, is_amount), invert=self._parts["operator"] == "!=")
        number = self._number()  # a Python number takes the column's own precision, in which 0.1 equals 0.1
        if np.any(slack):
            values = np.where(np.isclose(values, number, rtol=0, atol=slack), number, values)
        return np.asarray(_OPERATORS[self._parts["operator"]](values, number) & ~np.isnan(values))


class EpisodeTest(_Test):
    def __init__(self, chosen: EpisodeSet, text: str, flag: str) -> None:
        form = (
            "A test is FACT OP VALUE, such as 'return > 0' or 'max(success) == 1'. A fact is length, return, terminal, "
            f"or one of {listing(REDUCTIONS)} of a column.{' Give each test its own --where.' * (flag == '--where')}"
        )
        super().__init__(chosen, text, flag, r"(?P<fact>\w+)\s*(?:\(\s*(?P<column>.+?)\s*\))?", form)
        self._fact, self.column, self._component = self._parts["fact"].lower(), None, None
        if self._parts["column"] and self._fact in REDUCTIONS:
            self.column, self._component = self._column(f"{self._fact}({{}})" * (self._fact in ("first", "last")))
        elif self._parts["column"] or self._fact not in ("length", "terminal", "return"):
            raise OptionError(f"{self.label} names no fact. {form}")

    def _facts(self) -> tuple[Array, Array | float]:
        """Each episode's fact, and how far rounding may have moved it."""
        chosen, episodes = self._set, self._set.episodes
        if self.column:
            arguments = episodes, self.column, self._fact, self._component
            return reduced(*arguments), rounding(*arguments)
        if self._fact != "return":
            return episodes.lengths if self._fact == "length" else episodes.terminal, 0
        if (found := returns(chosen)) is None:
            raise OptionError(f"{self.label} needs rewards, and the store has none. Use sum(COLUMN).")
        return found, rounding(episodes, chosen.columns[chosen.roles["reward"]], "sum")

    def holds(self) -> Array:
        """For each episode, whether it passes. One that has no real row never does."""
        facts, slack = self._facts()
        passed = self._compare(np.asarray(facts), self.column, slack, self._fact in ("sum", "mean"))
        return np.asarray(passed & ~np.ma.getmaskarray(facts))


class RowTest(_Test):
    """`name` is a column's, or else `episode` or `step`."""

    def __init__(self, chosen: EpisodeSet, text: str) -> None:
        form = "A test is COLUMN OP VALUE, such as 'advantage > 0'. Give each test its own --rows."
        super().__init__(chosen, text, "--rows", r"""(?P<column>"[^"]*"|'[^']*'|[^=!<>]+?)""", form)
        self.name, self._own, self._component = self._parts["column"], None, None
        is_fact = re.fullmatch(rf"length|return|({'|'.join(REDUCTIONS)})\s*\(.*\)", self.name)
        if is_fact and self.name not in chosen.columns:
            raise OptionError(f"{self.label} is a test of whole episodes. Give it to --where instead.")
        if self.name not in ("episode", "step"):
            self._own, self._component = self._column("{}")
            self.name = self._own.name

    def holds(self, values: Array) -> Array:
        return self._compare(values.reshape(len(values), -1)[:, self._component or 0], self._own)
