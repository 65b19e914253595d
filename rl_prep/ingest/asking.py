"""Putting a question to the user: on a terminal as a choice, and elsewhere as the whole command for each answer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from rl_prep.core import progress
from rl_prep.core.errors import Unanswered
from rl_prep.core.messages import printable, shell_path
from rl_prep.sources.mapping import Entries, Mapping, as_toml
from rl_prep.sources.options import FetchOptions, as_flags
from rl_prep.sources.questions import Question


@dataclass(frozen=True)
class Call:
    """What the user asked for. `source` is None for episodes from Python, which no command can name."""

    source: str | None
    out: Path | None
    options: FetchOptions

    def with_answer(self, entries: Entries, in_python: bool) -> str:
        options = self.options.with_entries(entries)
        given = {
            spec.name: value
            for spec in fields(options)
            if spec.metadata and spec.name != "plan" and (value := getattr(options, spec.name)) != spec.default
        }
        if in_python or self.source is None:
            keywords = "".join(
                f", {name}={str(value) if isinstance(value, Path) else value!r}" for name, value in given.items()
            )
            source = "episodes" if self.source is None else repr(self.source)
            return f"rl_prep.fetch({source}, {str(self.out or 'STORE')!r}{keywords})"
        words = [shell_path(self.source), "-o", shell_path(self.out or "STORE"), *as_flags(given)]
        return f"rl-prep fetch {' '.join(words)}"

    def lines(self, question: Question, in_python: bool = False) -> list[str]:
        lines = [question.text, *(f"    {line}" for line in question.shown)]
        for number, answer in enumerate(question.answers, 1):
            lines += [f"  {number}. {answer.meaning}:", f"     {self.with_answer(answer.entries, in_python)}"]
        return lines

    def ask(self, question: Question) -> Entries:
        """The answer that the user chooses on a terminal. Without one, it stops."""
        if not progress.prompt:
            raise Unanswered(*self.lines(question), in_python=self.lines(question, in_python=True)) from None
        if (chosen := progress.prompt(self.lines(question), len(question.answers))) is None:
            raise Unanswered("No answer was chosen.") from None
        return question.answers[chosen].entries

    def plan(self, mapping: Mapping, questions: Sequence[Question]) -> str:
        """The entries that a question is about stay open, so that the file does not answer it unseen."""
        in_doubt = {key for question in questions for answer in question.answers for key in answer.entries} - {"ignore"}
        asked = (
            f"# {printable(line)}" for question in questions for line in ["", "Open question:", *self.lines(question)]
        )
        return as_toml(mapping, in_doubt) + "".join(f"{line.rstrip()}\n" for line in asked)
