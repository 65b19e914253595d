"""Drafting the templates of footage and of its tables from their paths.

Each path is cut into *cells*, such as a folder's number and the words around it. A cell that differs between the files
is an episode's where a table's path has the same values in one of its own. Only without such tables do words decide.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby, takewhile
from string import digits

from rl_prep.sources.episodes import EPISODE_NUMBER, LENS_NUMBER, without_suffix
from rl_prep.sources.formats.footage.templates import FIELD, NUMBER, claimed, key_of

Cut = Callable[[str], tuple[str, str, str]]  # a name as what may tell the episode, with the text before and after it
Cells = tuple[str, ...]  # three for each name in a path, then a picture's number, what follows it, and the suffix
Roles = dict[int, str]  # the field of each cell that has one

_EPISODE, _CAMERA, _STEP, _ANY = "{episode}", "{camera}", "{step}", "*"
_SEPARATORS = "-_. "
_VIEWS = "left|right|front|back|rear|top|side|center|centre|overhead|head|hand|wrist|gripper|ego|main"
_LENS = re.compile(rf"(?i)(?<![a-z])(cam|camera|view|{_VIEWS}|observation\.images)s?(?![a-z])|cam(?![a-z])")
_PICTURES = re.compile(r"(?i)(?<![a-z])(rgb|depth|colou?r|images?|imgs?|frames?)(?![a-z])")
_STEP_WORD = re.compile(r"(?i)(?<![a-z])(frame|step|t)[-_ ]?$")
_NAMED_FIELD = re.compile(
    r"(?i)(?<![a-z])(((frame|step|t)[-_ ]?)?\{step\}|(ep|episode|traj|demo|run|rollout)?[-_ =]?\{episode\})"
)
_SAYS_NOTHING = re.compile(r"(?i)videos?|clips|mp4s?|chunk-\d+|\d*|train(ing)?|test|val|valid|validation|eval|data")


def _common_start(texts: Iterable[Sequence[str]]) -> int:
    """How many letters or words they all begin with."""
    return len(list(takewhile(lambda own: len(set(own)) == 1, zip(*texts, strict=False))))


@dataclass(frozen=True)
class Templates:
    frames: dict[str, tuple[str, ...]]  # by camera
    tables: tuple[str, ...]


def _free_numbers(name: str, number: re.Pattern[str]) -> list[re.Match[str]]:
    return list(number.finditer(LENS_NUMBER.sub(lambda found: "_" * len(found[0]), name)))


@cache
def _at_numbers(name: str) -> tuple[str, str, str]:
    if called := EPISODE_NUMBER.search(name):
        return name[: called.start(1)], called[1], name[called.end(1) :]
    if not (numbers := _free_numbers(name, re.compile(r"\d+"))):
        lens = re.fullmatch(rf"(?i)(.+?)([-_. ]({_VIEWS}|cam)(?![a-z]).*)", name) if not _LENS.match(name) else None
        return ("", lens[1], lens[2]) if lens else ("", name, "")
    return name[: numbers[0].start()], name[numbers[0].start() : numbers[-1].end()], name[numbers[-1].end() :]


def _at_names(known: Collection[str], name: str) -> tuple[str, str, str]:
    """At the longest run of its words that is known."""
    gaps = list(re.finditer(r"[-_. ]+", name))
    starts, stops = [0, *(gap.end() for gap in gaps)], [*(gap.start() for gap in gaps), len(name)]
    spans = [(start, stop) for start in starts for stop in stops if name[start:stop] in known]
    start, stop = max(spans, key=lambda span: span[1] - span[0], default=(0, len(name)))
    return name[:start], name[start:stop], name[stop:]


def _own_names(tables: Sequence[str]) -> set[str]:
    """The tables' names without the words that all begin or end with, as in `walk_actions` and `run_actions`."""
    words = [re.split(r"([-_. ]+)", without_suffix(name).rpartition("/")[2]) for name in tables]
    start, end = (_common_start(own[::way] for own in words) for way in (1, -1))
    return {"".join(own[start : len(own) - end] or own) for own in words}


def _cells(path: str, cut: Cut, has_step: bool) -> Cells | None:
    *folders, stem = without_suffix(path).split("/")
    suffix, step, tail = path[len(without_suffix(path)) :], "", ""
    if has_step:
        hidden = EPISODE_NUMBER.sub(lambda found: "_" * len(found[0]), stem)
        if not (numbers := _free_numbers(hidden, NUMBER) or list(NUMBER.finditer(hidden))):
            return None
        number = next((own for own in numbers if _STEP_WORD.search(stem[: own.start()])), numbers[-1])
        stem, step, tail = stem[: number.start()], number[0], stem[number.end() :]
    last = cut(stem) if not has_step or _free_numbers(stem, NUMBER) else ("", "", stem)
    return (*(cell for folder in folders for cell in cut(folder)), *last, step, tail, suffix)


def _by_depth(paths: Iterable[str], cut: Cut, has_step: bool) -> list[list[Cells]]:
    groups = defaultdict(list)
    for cells in filter(None, (_cells(path, cut, has_step) for path in paths)):
        groups[len(cells)].append(cells)
    return list(groups.values())


def _varying(rows: Sequence[Cells]) -> list[int]:
    """Without the step and the suffix."""
    step = len(rows[0]) - 3
    return [at for at in (*range(step), step + 1) if len({row[at] for row in rows}) > 1]


def _distinct(rows: Iterable[Cells], cells: Iterable[int]) -> int:
    cells = list(cells)
    return len({tuple(row[at] for at in cells) for row in rows})


def _name(row: Cells, cell: int) -> str:
    return "".join(row[cell - cell % 3 : cell - cell % 3 + 3])


def _level(rows: Sequence[Cells]) -> int | None:
    """The last cell that looks as if it named the episode."""
    first, cores = rows[0], [at for at in range(1, len(rows[0]) - 3, 3) if rows[0][at]]
    numbered = [at for at in cores if _free_numbers(first[at], NUMBER)]
    plain = [at for at in cores if not _LENS.search(_name(first, at)) and not _PICTURES.search(_name(first, at))]
    called = [at for at in numbered if EPISODE_NUMBER.search(_name(first, at))]
    return max(called or set(numbered).intersection(plain) or numbered or plain, default=None)


def _have_equal_lengths(rows: Sequence[Cells], cell: int, others: list[int]) -> bool:
    """Whether each value of the cell has the same episodes, with the same uneven numbers of pictures."""
    lengths: dict[str, Counter[Cells]] = defaultdict(Counter)
    for row in rows:
        lengths[row[cell]][tuple(row[at] for at in others)] += 1
    first, *rest = lengths.values()
    return len(set(first.values())) > 1 and all(own == first for own in rest)


def _roles_by_words(rows: Sequence[Cells], are_pictures: bool) -> Roles:
    """A camera is named like one, and shows most episodes. For pictures, so is whatever lies below the episode."""
    level, varying = _level(rows), _varying(rows)
    below = [at for at in varying if are_pictures and (level is None or at // 3 > level // 3 or at > len(rows[0]) - 5)]

    def is_camera(cell: int) -> bool:
        if any(_LENS.search(row[cell]) or (are_pictures and _PICTURES.search(row[cell])) for row in set(rows)):
            return True
        return are_pictures and _have_equal_lengths(rows, cell, [at for at in varying if at != cell])

    named = [at for at in varying if at not in below and at != level and is_camera(at)]
    episodes = [at for at in varying if at not in (*below, *named)]
    shown = _distinct(rows, episodes + named)
    if shown == _distinct(rows, episodes) or 2 * shown <= _distinct(rows, episodes) * _distinct(rows, named):
        episodes, named = episodes + named, []
    episodes = episodes or ([] if level is None else [level])
    return dict.fromkeys(below + named, _CAMERA) | dict.fromkeys(episodes, _EPISODE)


def _shared_cells(frames: Sequence[Cells], tables: Sequence[Cells]) -> dict[int, int]:
    """For the frames' cells whose values a cell of the tables has too, that cell."""
    level, steps = _level(frames), [len(frames[0]) - 3] * bool(frames[0][-3])
    named = {row[at] for at in _varying(tables) for row in tables if at % 3 == 1 and not row[at].isdecimal()}
    folders = (at for at in range(1, len(frames[0]) - 6, 3) if frames[0][at] in named)
    cells = {*_varying(frames), *steps, *folders, *([] if level is None else [level])}
    ours = {at: set(map(key_of, {row[at] for row in frames})) - {()} for at in cells}
    theirs = {at: set(map(key_of, {row[at] for row in tables})) - {()} for at in range(len(tables[0]) - 1)}
    scores = {
        (at, other): (len(own & values) / len(own | values), at == level)
        for at, own in ours.items()
        for other, values in theirs.items()
        if 2 * len(own & values) >= max(min(len(own), len(values)), 1) and (at not in steps or len(values) > 1)
    }
    shared: dict[int, int] = {}
    for at, other in sorted(scores, key=scores.__getitem__, reverse=True):
        if at not in shared and other not in shared.values():
            shared[at] = other
    return shared


def _tied_to(rows: Sequence[Cells], episodes: list[int]) -> Roles:
    """The other cells that differ: a camera where an episode has several values, and otherwise of no account."""
    count = _distinct(rows, episodes)
    others = (at for at in _varying(rows) if at not in episodes)
    return {at: _ANY if _distinct(rows, [*episodes, at]) == count else _CAMERA for at in others}


def _wildcard(values: set[str]) -> str:
    shortest = min(values, key=len)
    start, end = (shortest[::way][: _common_start(value[::way] for value in values)][::way] for way in (1, -1))
    return f"{start.rstrip(digits)}*{end.lstrip(digits) if len(start + end) < len(shortest) else ''}"


def _templates(rows: Sequence[Cells], roles: Roles) -> dict[str, Cells]:
    """A template for each camera and suffix, with one of its rows."""
    fields = {at: role for at, role in roles.items() if role in (_EPISODE, _STEP)}
    fields |= {at: _wildcard({row[at] for row in rows}) for at, role in roles.items() if role == _ANY}
    for _, own in groupby(sorted(at for at in fields if fields[at] == _EPISODE), lambda at: at // 3):
        first, *later = own
        fields |= dict.fromkeys(range(first + 1, max(later, default=first) + 1), "")
    found = {}
    for row in {tuple(cell for at, cell in enumerate(row) if at not in fields): row for row in rows}.values():
        cells = [fields.get(at, cell) for at, cell in enumerate(row)]
        found["/".join("".join(cells[at : at + 3]) for at in range(0, len(cells) - 3, 3)) + "".join(cells[-3:])] = row
    return found


def _words(template: str, below_episode: bool) -> list[str]:
    """The names in a template that may tell its camera."""
    *folders, stem = without_suffix(template).split("/")
    last = max((at for at, folder in enumerate((*folders, stem)) if _EPISODE in folder), default=-1)
    words = [
        folder
        for at, folder in enumerate(folders)
        if not FIELD.search(folder)
        and (at > last or not below_episode or _LENS.search(folder) or _PICTURES.search(folder))
    ]
    stem = _NAMED_FIELD.sub("*", stem)
    return [*words, *filter(None, (piece.strip(_SEPARATORS) for piece in FIELD.split(stem)[::2]))]


def camera_names(templates: Sequence[str], tables: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Cameras go by the words that tell them apart. A lone one goes by its last word, or by what it is."""
    are_pictures = _STEP in templates[0]
    stems = dict.fromkeys(map(without_suffix, templates))
    words = {stem: _words(f"{stem}.x", below_episode=are_pictures and len(stems) == 1) for stem in stems}
    common = set.intersection(*map(set, words.values()))
    taken = {word for table in tables for word in _words(table, False)}
    cameras = defaultdict(list)
    for template in templates:
        own = words[without_suffix(template)]
        if are_pictures or not tables:
            own = [word for word in own if word not in common] or own[-1:] * are_pictures
        else:
            own = [word for word in own if word not in taken and not _SAYS_NOTHING.fullmatch(word)]
            own = [re.sub(f"^({'|'.join(map(re.escape, taken))})[-_. ]", "", word) for word in own] if taken else own
        cameras[".".join(own) or ("image" if are_pictures else "video")].append(template)
    return {name: tuple(own) for name, own in cameras.items()}


def _named(templates: Sequence[str], tables: Sequence[str], frames: Sequence[str]) -> Templates:
    """Templates that never show the same moment are one camera. A picture or two, such as goal_1.png, is none."""
    found = claimed([(template, template) for template in templates], frames)
    most = max(map(len, found.values()), default=0)
    sizes = {template: Counter(match.key for match in own) for template, own in found.items() if own}
    kept = [
        name for name, own in sizes.items() if _STEP not in name or max(own.values()) > 2 or 2 * own.total() > most > 1
    ]
    if not kept:
        return Templates({}, ())
    moments = [(match.key, match.step if _STEP in name else 0) for name in kept for match in found[name]]
    if len(set(moments)) == len(moments):
        names = list(camera_names(kept, tables))
        return Templates(
            {names[0] if len(names) == 1 else "image" if _STEP in kept[0] else "video": tuple(kept)}, tuple(tables)
        )
    cameras: dict[str, tuple[str, ...]] = {}
    for name, own in camera_names(kept, tables).items():
        moments = [(match.key, match.step) for template in own for match in found[template]]
        by_suffix = {f"{name}_{template.rpartition('.')[2]}".removeprefix("image_"): (template,) for template in own}
        cameras |= by_suffix if _STEP in own[0] and 2 * len(set(moments)) <= len(moments) else {name: own}
    return Templates(cameras, tuple(tables))


def templates_alone(frames: Sequence[str], are_pictures: bool) -> Templates:
    """For footage whose tables, if it has any, do not tell its episodes by their names."""
    templates: list[str] = []
    for rows in _by_depth(frames, _at_numbers, are_pictures):
        roles = _roles_by_words(rows, are_pictures)
        templates += _templates(rows, roles | ({len(rows[0]) - 3: _STEP} if are_pictures else {}))
    return _named(templates, (), frames)


def _paired(frames: list[Cells], groups: list[list[Cells]]) -> Iterator[tuple[list[str], list[str]]]:
    """The templates of some frames, with those of each group of tables that shares cells with them."""
    step = len(frames[0]) - 3
    for tables in groups:
        shared = _shared_cells(frames, tables)
        episodes = sorted(at for at in shared if at != step)
        ours = {tuple(key_of(row[at]) for at in episodes) for row in frames}
        tables = [row for row in tables if tuple(key_of(row[shared[at]]) for at in episodes) in ours]
        theirs = {tuple(key_of(row[shared[at]]) for at in episodes) for row in tables}
        mixes_episodes = not episodes and _varying(frames) and _EPISODE in _roles_by_words(frames, True).values()
        if not shared or not tables or mixes_episodes:
            continue
        rows = [row for row in frames if tuple(key_of(row[at]) for at in episodes) in theirs]
        roles = _tied_to(rows, episodes) | dict.fromkeys(episodes, _EPISODE) | ({step: _STEP} if rows[0][step] else {})
        own = {shared[at]: _STEP if at == step else _EPISODE for at in shared}
        yield list(_templates(rows, roles)), list(_templates(tables, _tied_to(tables, list(own)) | own))


def templates_by_name(frames: Sequence[str], tables: Sequence[str], are_pictures: bool) -> Templates | None:
    """Of the ways to cut the names, the one by which the most tables find their frames."""
    best, most = None, 0
    ways: list[tuple[Cut, bool]] = [(_at_numbers, False), (partial(_at_names, _own_names(tables)), False)]
    ways += [(_at_numbers, True)] if are_pictures else []  # for a table beside each picture
    for cut, has_step in ways:
        suffixes = groupby(
            sorted(tables, key=lambda name: name.rpartition(".")[2]), lambda name: name.rpartition(".")[2]
        )
        groups = [rows for _, own in suffixes for rows in _by_depth(own, cut, has_step)]
        pairs = [pair for rows in _by_depth(frames, cut, are_pictures) for pair in _paired(rows, groups)]
        fields = max((own[0].count(_EPISODE) for own, _ in pairs), default=0)
        pairs = [pair for pair in pairs if pair[0][0].count(_EPISODE) == fields or not are_pictures]
        theirs = list(dict.fromkeys(template for _, own in pairs for template in own))
        found = _named(list(dict.fromkeys(template for own, _ in pairs for template in own)), theirs, frames)
        cameras = claimed([("", template) for own in found.frames.values() for template in own], frames)
        keys = {match.key for match in cameras.get("", ())}
        paired = sum(match.key in keys for match in claimed([("", own) for own in theirs], tables).get("", ()))
        if paired > most:
            best, most = found, paired
        if most == len(tables):
            break
    return best
