"""Path templates, such as `{episode}/{camera}/{step}.png`. Each field and `*` stand for some text within one name."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rl_prep.sources.episodes import without_suffix

Key = tuple[str | int, ...]

NUMBER = re.compile(r"\d{4}(?:[-_:.T ]?\d\d){5}[-_.]\d{1,9}|\d{4}(?:[-_:.T ]\d\d){5}|\d{9,}\.\d{1,9}|\d+")
FIELD = re.compile(r"(\{(?:episode|camera|step)\}|\*)")
_PATTERNS = {"{episode}": "([^/]+?)", "{camera}": "([^/]+?)", "{step}": f"({NUMBER.pattern})", "*": "([^/]*)"}


@dataclass(frozen=True)
class Match:
    file: str
    key: Key  # the same for all the files of a recording
    label: str  # its path as far as it names the recording
    camera: str
    step: int | None


def key_of(*texts: str) -> Key:
    """`run-07` and `run_7` have one key."""
    words = re.findall(r"\d+|[^-_./ \d]+", "/".join(texts))
    return tuple(int(word) if word.isdecimal() and len(word) < 100 else word for word in words)


def _step(number: str) -> int:
    """A time stamp's fraction is given nine digits, so that .5 comes after .25."""
    whole, fraction = found.groups() if (found := re.fullmatch(r"(.{9,})[._-](\d+)", number)) else (number, "")
    return int(re.sub(r"\D", "", whole) + (fraction and fraction.ljust(9, "0")))


def matches(template: str, files: Iterable[str]) -> Iterator[Match]:
    """Only the source's own files are matched, so no template leads outside it."""
    pieces = FIELD.split(template.removeprefix("./"))
    pattern = re.compile("".join(_PATTERNS.get(piece) or re.escape(piece) for piece in pieces))
    groups = {field: [at for at, own in enumerate(pieces[1::2], 1) if own == field] for field in _PATTERNS}
    for found in filter(None, map(pattern.fullmatch, files)):
        stem, steps, episodes = without_suffix(found.string), groups["{step}"], groups["{episode}"]
        end = found.end(episodes[-1]) if episodes else len(stem)
        label = stem[: end + len(stem[end:].partition("/")[0])]
        yield Match(
            found.string,
            key_of(*(found[at] for at in episodes)),
            label[: found.start(steps[0])] if steps and found.start(steps[0]) >= end * bool(episodes) else label,
            ".".join(found[at] for at in groups["{camera}"]),
            _step(found[steps[0]]) if steps else None,
        )


def claimed(templates: Iterable[tuple[str, str]], files: Iterable[str]) -> dict[str, list[Match]]:
    """The matches for each name of some (name, template) pairs. A file goes to the most spelt-out template."""
    templates, free = list(templates), dict.fromkeys(files)
    found: dict[str, list[Match]] = {name: [] for name, _ in templates}
    for name, template in sorted(templates, key=lambda pair: -len(FIELD.sub("", pair[1]))):
        for match in list(matches(template, free)):
            found[name].append(match)
            del free[match.file]
    return found
