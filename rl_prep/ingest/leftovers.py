"""What `fetch` does not read. It is all named, and where it could be what the user came for, `fetch` asks."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator

from rl_prep.core import names
from rl_prep.core.messages import count, listing, size_text
from rl_prep.core.progress import warn
from rl_prep.disk.images import SUFFIXES
from rl_prep.ingest.reading import Reading
from rl_prep.sources.account import NO_DATA, VIDEO_SUFFIXES, is_settled, leave_out
from rl_prep.sources.files.kinds import is_metadata, kind_of_name
from rl_prep.sources.files.npz import SINGLE_VALUE
from rl_prep.sources.formats.zarr_listing import may_match_in_zip
from rl_prep.sources.places.base import Files, matching
from rl_prep.sources.questions import OWN_EPISODES, Answer, Question
from rl_prep.sources.roles import MARKS, likely_roles
from rl_prep.sources.survey import ONE_VALUE

_NO_STEPS = re.compile(
    r"(?i)\.(ya?ml|toml|ini|cfg|pdf|html?|svg|rst|lock|bib|gif|wav|mp3|srt)$|(^|/)requirements[^/]*$"
)
_BOUNDS = re.compile(r"(ep|episode|traj)s?(end|start|len|length|offset|boundarie|bound)s?|dones|terminals|timeouts")
_CRUMBS = 4096  # bytes
_FEW_PICTURES = 8


def ignore(files: Files, patterns: Iterable[str]) -> None:
    matches = {pattern: matching(pattern, files.sizes) for pattern in patterns}
    for pattern, found in matches.items():
        if not found and not may_match_in_zip(files, pattern):
            warn(f"--ignore {pattern!r} matches no file. The source has: {listing(files.sizes, 5)}.")
        leave_out("file", found, "ignored on request", warning=False)
        for name in found:
            files.sizes.pop(name, None)


def _patterns(unread: Collection[str], files: Files) -> tuple[str, ...]:
    """Few patterns that match these files and no others."""
    patterns: dict[str, None] = {}
    others, covered = [name for name in files.sizes if name not in unread], set[str]()
    for name in (name for name in unread if name not in covered):
        exact = re.sub(r"[*?[]", r"[\g<0>]", name)
        widest = (f"*{posixpath.splitext(exact)[1]}", posixpath.dirname(exact), re.sub(r"\d+", "*", exact))
        pattern = next((own for own in widest if own not in ("", "*") and not matching(own, others)), exact)
        patterns[pattern] = None
        covered.update(matching(pattern, unread))
    return tuple(patterns)


def _first_lines(files: Files, name: str) -> list[str]:
    if not name.lower().endswith((".txt", ".csv", ".tsv")) or files.sizes[name] > 64 << 20:
        return []
    with open(files.path(name), "rb") as file:
        return file.read(400).decode(errors="replace").splitlines()[:3]


def _could_be_needed(reading: Reading, unread: list[str]) -> dict[str, list[str]]:
    """For each thing that the store would lack, the files that could hold it."""
    layout, given = reading.layout, reading.options.roles
    lacks = {role: not layout.role(role) and role not in given for role in ("action", "reward", "frames")}
    videos, pictures = ([name for name in unread if name.lower().endswith(own)] for own in (VIDEO_SUFFIXES, SUFFIXES))
    tables = [name for name in unread if not name.lower().endswith((*VIDEO_SUFFIXES, *SUFFIXES))]
    stems = {name: names.plain(posixpath.basename(name).partition(".")[0]) for name in tables}
    is_cut = any(layout.role(role) for role in MARKS) or layout.offsets or reading.source.listed
    is_only_frames = layout.mapping.format == "footage" or not layout.state
    footage = videos * (len(videos) > 1) + pictures * (len(pictures) > _FEW_PICTURES)
    return {
        "episodes' bounds": [name for name in tables if not is_cut and _BOUNDS.fullmatch(stems[name])],
        "actions": [name for name in tables if lacks["action"] and (is_only_frames or "act" in name.lower())],
        "rewards": [name for name in tables if lacks["reward"] and "rew" in name.lower()],
        "frames": footage * lacks["frames"],
    }


def _as_table(file: str, lines: list[str]) -> list[Answer]:
    """For a .txt file without a header line."""
    cells = re.split(r"\s*[,;\t| ]\s*", lines[0].strip()) if lines and file.lower().endswith(".txt") else []
    columns = tuple(
        "image" if cell.lower().endswith(SUFFIXES) else "action" if at == len(cells) - 1 else f"column_{at}"
        for at, cell in enumerate(cells)
    )
    answer = Answer("It is a table with these columns (put in your own names)", {"names": columns})
    return [answer] * (len(set(columns)) == len(columns) > 0)


def _lost_files(reading: Reading, unread: list[str]) -> Iterator[Question]:
    files = reading.source.files
    for what, found in _could_be_needed(reading, unread).items():
        if found:
            shown, them = _first_lines(files, found[0]), "it" if len(found) == 1 else "them"
            yield Question(
                f"{listing(found, 3)} could be the {what}, but cannot be read with the rest, and the store would have "
                f"none. To read {them} with your own code, give rl_prep.fetch the episodes.",
                [*_as_table(found[0], shown), Answer("Go on without", {"ignore": _patterns(found, files)})],
                shown or OWN_EPISODES,
            )
            return
    if reading.options.roles.get("frames") == ():
        unread = [name for name in unread if not name.lower().endswith((*VIDEO_SUFFIXES, *SUFFIXES))]
    size = sum(files.sizes[name] for name in unread)
    if size > max(sum(files.sizes.values()) - size, _CRUMBS):
        yield Question(
            f"Most of {files.label} would be left out: {size_text(size)} in {count(len(unread), 'file')} "
            f"({listing(unread, 3)}). If those are the episodes, leave the others out with --ignore, or choose their "
            "folder with --subdir.",
            [Answer("Go on without them", {"ignore": _patterns(unread, files)})],
        )


def _lost_arrays(reading: Reading) -> Iterator[Question]:
    layout, left = reading.layout, reading.draft.left
    lost = [name for name, reason in left.items() if reason not in (ONE_VALUE, SINGLE_VALUE)]
    if lost and not (layout.cameras or layout.state or "action" in layout.mapping.columns):
        yield Question(
            f"Nothing in {reading.survey.file} is known to be frames, a state or an action, and {listing(lost, 3)} "
            f"would be left out ({left[lost[0]]}). If the episodes are in there, read them with your own code and "
            "give them to rl_prep.fetch.",
            [Answer("Go on without", {"columns.action": ()})],
            OWN_EPISODES,
        )
    for role, (name, *_) in likely_roles(left, {}).items():
        is_needed = role in ("action", "reward") or (role == "state" and not layout.cameras)
        is_lost = left[name] != ONE_VALUE and role not in layout.mapping.columns and reading.source.extras is None
        if is_needed and is_lost:
            yield Question(
                f"{name!r} in {reading.survey.file} looks like the {role}, but is not read: {left[name]}. Repair it, "
                "or read it with your own code and give rl_prep.fetch the episodes.",
                [Answer("Go on without", {f"columns.{role}": ()})],
                OWN_EPISODES if "pickle" in left[name] else (),
            )


def account_for_arrays(reading: Reading) -> None:
    left = reading.draft.left
    for reason in dict.fromkeys(left.values()):
        is_grave = reason.startswith(("more than", "not frames", "its codec")) or None
        leave_out("array", [name for name in left if left[name] == reason], reason, is_grave)
    leave_out("array", reading.draft.unchosen, "not a chosen camera", warning=False)


def account_for_files(reading: Reading, used: Collection[str]) -> list[Question]:
    source = reading.source
    own = {*source.all_files, *(name for part in source.parts for name in source.tables(part))}
    unused = [name for name in source.files.sizes if name not in used and not NO_DATA.search(name)]
    leave_out("file", (name for name in unused if name in own), "not needed for the chosen episodes", warning=False)
    reason = f"the format ({reading.layout.title}) has no use for such files, and --ignore leaves them out on purpose"
    leave_out("file", unused, reason)
    is_extra = re.compile(source.extras if source.extras is not None else "(?!)").search
    unread = [
        name
        for name in unused
        if not (is_settled("file", name) or is_extra(name) or is_metadata(name) or _NO_STEPS.search(name))
    ]
    unread = [name for name in unread if source.files.sizes[name] or kind_of_name(name)]  # not marks such as _SUCCESS
    return [*_lost_arrays(reading), *_lost_files(reading, unread)]
