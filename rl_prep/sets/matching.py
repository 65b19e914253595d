"""Which streams of the stores in a merge are the same stream."""

from collections.abc import Mapping

import numpy as np

from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.progress import warn
from rl_prep.core.streams import Stream
from rl_prep.disk.camera import Camera
from rl_prep.disk.specs import LeftOut
from rl_prep.sets.merged import SOURCE, SOURCE_EPISODE

Matched = dict[str, list[str | None]]  # a merged stream, and each store's own name for it


def _form(stream: Stream) -> str:
    """Streams can be joined where this is equal."""
    if isinstance(stream, Camera):
        return f"frames of {count(stream.channels, 'channel')}"
    return f"{'text' if stream.texts else 'numbers'} of shape {shape_text(stream.shape)}"


def _renamed(stores: Mapping[str, EpisodeSet], rename: Mapping[str, str]) -> list[dict[str, str]]:
    """For each store, its streams' own names by their new ones."""
    everything = dict.fromkeys(name for store in stores.values() for name in store.streams)
    if unknown := [old for old in rename if old not in everything]:
        raise OptionError(f"No store has {unknown[0]!r}. Give --rename one of: {listing(everything, 100)}.")
    found = []
    for label, store in stores.items():
        found.append({rename.get(name, name): name for name in store.streams})
        if lost := [name for name in store.streams if name not in found[-1].values()]:
            raise OptionError(f"With --rename, {label} would have two streams named {rename.get(lost[0], lost[0])!r}.")
    return found


def _check_actions(stores: Mapping[str, EpisodeSet]) -> None:
    forms = {}
    for label, store in stores.items():
        action = store.columns.get(store.roles.get("action", ""))
        kind = action and ("floats" if action.dtype.kind == "f" else "integers")
        forms[f"{kind} of shape {shape_text(action.shape)}" if action else "none"] = label
    if len(forms) > 1:
        raise DataError(
            f"The stores' actions differ: {listing(f'{label} has {form}' for form, label in forms.items())}. "
            "Fetch them so that they agree; --column action=A,B joins columns, and action=none leaves them out."
        )


def _by_role(stores: Mapping[str, EpisodeSet], rename: Mapping[str, str]) -> tuple[Matched, dict[str, str]]:
    """Columns with one role are one stream, whatever they are called. A store without inner terminals has none set."""
    matched, roles = {}, {}
    for role in ("action", "reward", "terminal"):
        own = [store.roles.get(role) for store in stores.values()]
        if all(own) or (role == "terminal" and any(own)):
            name = next(filter(None, own))
            roles[role] = rename.get(name, name)
            matched[roles[role]] = own
        elif any(own):
            lacking = [label for label, name in zip(stores, own, strict=True) if not name]
            warn(f"The merged store has no {role}s, because {listing(lacking, 3)} has none.")
    return matched, roles


def _problem(name: str, stores: Mapping[str, EpisodeSet], own: list[str | None]) -> str | None:
    if name in (SOURCE, SOURCE_EPISODE):
        return "the merge makes its own, so keep it with --rename"
    if lacking := [label for label, part in zip(stores, own, strict=True) if not part]:
        return f"missing from {listing(lacking, 3)}, or under a name that needs --rename"
    streams = [store.streams[str(part)] for store, part in zip(stores.values(), own, strict=True)]
    if len(forms := dict.fromkeys(map(_form, streams))) > 1:
        return f"the stores have {' and '.join(forms)}"
    paddings = [stream.padding.astype(np.float64) for stream in streams if not stream.is_camera]
    if not all(np.allclose(padding, paddings[0], rtol=0.02, atol=0.02) for padding in paddings):
        return "the stores' values for a black frame differ, so different functions made them"
    return None


def match_streams(
    stores: Mapping[str, EpisodeSet], rename: Mapping[str, str]
) -> tuple[Matched, dict[str, str], list[LeftOut]]:
    """The streams, their roles, and those that are left out."""
    _check_actions(stores)
    known, (matched, roles) = _renamed(stores, rename), _by_role(stores, rename)
    with_role = [{own[place] for own in matched.values()} for place in range(len(stores))]
    free = [
        {new: own for new, own in names.items() if own not in taken}
        for names, taken in zip(known, with_role, strict=True)
    ]
    left_out: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for names in free for name in names):
        own = [names.get(name) for names in free]
        if problem := "the name belongs to a column with a role" if name in matched else _problem(name, stores, own):
            left_out.setdefault(problem, []).append(name)
        else:
            matched[name] = own
    for problem, names in left_out.items():
        warn(f"Leaving out {listing(names, 40)}: {problem}.")
    return matched, roles, [LeftOut(kind="array", names=names, reason=problem) for problem, names in left_out.items()]
