"""What `fetch` asks where a fact has no basis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import Unanswered
from rl_prep.sources.mapping import Entries

OWN_EPISODES = (
    "import pickle, rl_prep",
    "def episodes():",
    "    for episode in pickle.load(open('episodes.pkl', 'rb')):  # or any other way to read yours",
    "        yield {",
    "            'observations': episode['obs'],  # T + 1 rows; T will do with alignment='from'",
    "            'actions': episode['act'],  # T rows",
    "            'rewards': episode['rew'],",
    "            'terminated': episode['won'],  # T flags, or one for the episode",
    "        }",
    "rl_prep.fetch(episodes(), 'data/store')",
)

_MOST_SHOWN = 4


@dataclass(frozen=True)
class Answer:
    meaning: str
    entries: Entries


@dataclass(frozen=True)
class Question:
    text: str
    answers: Sequence[Answer]
    shown: Sequence[str] = ()  # the user's own rows


class Asked(Unanswered):
    """Carries questions up to `fetch`, which knows the command that each answer belongs in."""

    def __init__(self, *questions: Question) -> None:
        super().__init__(*(question.text for question in questions))
        self.questions = questions


def brief(value: Array) -> str:
    """The start of one row's value."""
    items = np.ravel(value).tolist()
    words = [f"{item:.4g}" if isinstance(item, float) else str(item)[:32] for item in items[:_MOST_SHOWN]]
    return words[0] if len(items) == 1 else f"[{', '.join(words)}{', ...' * (len(items) > _MOST_SHOWN)}]"


def first_rows(name: str, rows: Array) -> str:
    return f"{name}: {', '.join(map(brief, rows[:_MOST_SHOWN]))}{', ...' * (len(rows) > _MOST_SHOWN)}"
