"""The parts that all cards share, and the signature that tells a card of ours from one that was edited."""

import re
from collections.abc import Iterable, Sequence

import yaml

from rl_prep.core.arrays import Json
from rl_prep.core.messages import printable
from rl_prep.disk.manifest import digest
from rl_prep.disk.specs import Origin

CARD = "README.md"
_BAR = "\\|"


def code(text: object) -> str:
    """Text from the data, which Markdown must not read as its own."""
    text = printable(str(text))
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _source_line(origin: Origin) -> str:
    name = code(origin.name)
    if origin.commit and re.fullmatch(r"[\w./-]+", origin.name):
        name = f"[{name}](https://huggingface.co/datasets/{origin.name}) at commit {code(origin.commit[:12])}"
    terms = f"Its licence is {code(origin.license)}." if origin.license else "Its licence is not known here."
    return f"- {name}, read as {code(origin.format)}. {terms}"


def header(origins: Sequence[Origin], entries: Json) -> list[str]:
    """The Hub refuses a licence that is not on its list, so only one that it has accepted before is named here."""
    licences = {origin.license if origin.commit else None for origin in origins}
    name = licences.pop() if len(licences) == 1 else None
    named = {"license": name} if name and re.fullmatch(r"(?!other)[a-z0-9.-]+", name) else {}
    return ["---", yaml.safe_dump(named | entries, sort_keys=False).rstrip(), "---", ""]


def sources(origins: Sequence[Origin]) -> list[str]:
    return ["## Source", "", *dict.fromkeys(map(_source_line, origins)), ""]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = (f"| {' | '.join(cell.replace('|', _BAR) for cell in cells)} |" for cells in (headings, *rows))
    return [next(lines), "|" + "---|" * len(headings), *lines]


def signed(lines: Sequence[str], key: str) -> bytes:
    """`key` is the folder that it describes, from the card's own."""
    text = "\n".join(lines) + "\n"
    return f"{text}\n<!-- rl-prep writes this card again unless it is edited: {digest([text, key])} -->\n".encode()


def is_unedited(card: bytes, key: str) -> bool:
    return not card or card == signed([card.decode(errors="replace").rpartition("\n\n<!--")[0]], key)
