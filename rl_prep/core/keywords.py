"""A message that names flags, as a Python caller should read it: with the keywords of the same names."""

import re
from collections.abc import Collection

_KEPT = (
    r"""^ .*|`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|\brl-prep (?:fetch|build-\w+|derive|merge|shard|export|inspect) \S+ -.*"""
)
_WORD = r"""'[^']*'|"[^"]*"|[^\s()]*[^\s().,;:]"""
_FLAG = re.compile(rf"{_KEPT}|(?<![\w/.-])--(?P<name>[a-z]+(?:-[a-z]+)*)\b(?![=/-]|\.\w)(?: (?!--)(?P<word>{_WORD}))?")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_LIKE_A_VALUE = re.compile(r"""['"]|[A-Z][A-Z,]+$|.*[\d=_/*]""")
_LAST_WORD = re.compile(r"(?!(too|instead|alone|either|again|does|says|asks|is)\b)[\w-]+(\.( |$)|$)")

_switches: set[str] = set()
_dicts: set[str] = set()
_choices: dict[str, set[str]] = {}


def declare(name: str, is_switch: bool, takes_pairs: bool, choices: Collection[str]) -> None:
    """Options declare themselves, so that a flag's value can be told from the next word of the sentence."""
    _switches.update([name] * is_switch)
    _dicts.update([name] * takes_pairs)
    _choices.setdefault(name, set()).update(choices)


def _value(name: str, word: str) -> str:
    text = word[1:-1] if word[0] in "'\"" else word
    if name in _dicts and "=" in text:
        return repr(dict([text.split("=", 1)]))
    return text if _NUMBER.fullmatch(text) else repr(text)


def _keyword(found: re.Match[str]) -> str:
    if not found["name"]:
        return found[0]
    name, word = found["name"].replace("-", "_"), found["word"] or ""
    ends_sentence = word and _LAST_WORD.match(found.string, found.start("word"))
    if (switch := name.removeprefix("no_")) in _switches:
        keyword = f"{switch}={switch == name}"
    elif word in _choices.get(name, ()) or _LIKE_A_VALUE.match(word) or ends_sentence:
        return f"{name}={_value(name, word)}"
    else:
        keyword = f"`{name}`"
    return f"{keyword} {word}".rstrip()


def with_keywords(line: str) -> str:
    """`--val 0.1` becomes val=0.1. Whole commands, indented lines and all that is in quotes stay as they are."""
    return _FLAG.sub(_keyword, line)
