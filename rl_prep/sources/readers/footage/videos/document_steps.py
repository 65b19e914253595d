"""How many steps a document beside a video has, and which of its lists have an entry for each."""

from collections.abc import Collection

from rl_prep.core import names
from rl_prep.core.messages import count
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.readers.footage.columns import find_roles
from rl_prep.sources.readers.footage.frame_counts import mismatch
from rl_prep.sources.readers.footage.videos.recordings import Recording
from rl_prep.sources.roles import FLAGS

_MOST_IN_A_VALUE = 4  # a list of no more, such as a size or a box, does not give the number of steps


def _needed(columns: Collection[str], options: FetchOptions) -> list[str]:
    """The columns that must have an entry for each step, with the one that counts the steps first."""
    roles = find_roles(columns, options)
    found = [name for role in ("action", "reward", *FLAGS) for name in roles.get(role, ())]
    return [*found, *filter(None, [names.main_state(columns)])]


def count_steps(recording: Recording, options: FetchOptions) -> None:
    lists = {name: length for name, length in recording.spans[0].lists.items() if length}
    needed, longest = _needed(lists, options), max(lists.values(), default=0)
    recording.steps = lists[needed[0]] if needed else longest if longest > _MOST_IN_A_VALUE else None


def unfit_lists(recordings: list[Recording], options: FetchOptions) -> set[str]:
    """Hold the documents' lists against their frames, and give those that have no entry for each step."""
    unfit = set()
    for recording in recordings:
        table, lists, frames = recording.spans[0].table, recording.spans[0].lists, recording.frames
        if recording.steps is None and frames > 1 and frames - 1 in lists.values() and frames not in lists.values():
            recording.steps = frames - 1
        odd = {name for name, length in lists.items() if length not in (recording.steps, frames)}
        for name in odd.intersection(_needed([name for name in lists if lists[name]], options)):
            video = next(iter(recording.videos.values()))
            raise mismatch(video, frames, "frame", table, f"{count(lists[name], 'step')} in {name!r}")
        unfit |= odd
    return unfit
