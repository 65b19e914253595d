"""Things in the data that often spoil a training run, each with its remedy."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.messages import count
from rl_prep.disk.manifest import StoreManifest
from rl_prep.report.scan import Scanned, View
from rl_prep.sets.alignment import shown_alignment
from rl_prep.sets.dataset import Dataset
from rl_prep.sets.jumps import Jumps
from rl_prep.sets.store import Store
from rl_prep.sources.options import as_flags
from rl_prep.sources.roles import FLAGS, usual_roles

FROZEN_FRAMES = 10
SHORT_ROWS, SHORT_SHARE = 3, 0.1

LEAVE_OUT = "leave those episodes out with --exclude"


def finding(kind: str, message: str, remedy: str, episodes: Sequence[int] = (), columns: Sequence[str] = ()) -> Json:
    """`exclude` holds the episodes to drop in order to be rid of it."""
    found: Json = {
        "kind": kind,
        "message": message,
        "remedy": remedy,
        "episodes": list(episodes),
        "exclude": list(episodes),
    }
    return found | ({"columns": list(columns)} if columns else {})


def _bound_findings(store: Store, chosen: EpisodeSet, frames: bool) -> Iterator[Json]:
    """The tests of `fetch`. A store that has no mapping has its roles by the usual names."""
    mapping = store.folder.manifest.mapping if isinstance(store.folder.manifest, StoreManifest) else {}
    roles = {role: own[0] for role, own in (mapping.get("columns") or usual_roles(chosen.columns)).items() if own}
    time = chosen.columns.get(roles.get("time", ""))
    taken = {chosen.state, *chosen.roles.values(), *(name for role, name in roles.items() if role not in FLAGS)}
    parallel = chosen.columns.get(roles.get("environment", ""))
    environments = parallel.take(chosen.episodes.starts) if parallel else None
    jumps = Jumps(chosen, [name for name in chosen.columns if name not in taken], environments, frames)
    doubts = [
        *jumps.hidden_bounds(),
        *(doubt for doubt in jumps.wrong_resets() if doubt.kind == "late_reset"),  # `reset_frame` is the other
        *jumps.padding(),
        *jumps.false_last_states(),
        *jumps.false_bounds(~chosen.episodes.terminal),
        *jumps.gaps(time.name if time and not time.texts and prod(time.shape) == 1 else None, any_column=not time),
    ]
    for doubt in doubts:
        remedy = f"If so, fetch again with {' '.join(as_flags(doubt.remedy))}."
        yield finding(doubt.kind, doubt.message, remedy, doubt.episodes) | {"exclude": []}


def reading_findings(store: Store, kept: Array, frames: bool, subject: str = "The store's alignment") -> Iterator[Json]:
    """For each fetched store behind this one that has `kept` episodes, which is a mask over the store's own."""
    if store.parents:
        ends = np.cumsum([len(parent.set.episodes) for parent in store.parents])[:-1]
        for parent, own, here in zip(
            store.parents, np.split(kept, ends), np.split(store.set.episodes.ids, ends), strict=True
        ):
            ids = dict(zip(parent.set.episodes.ids.tolist(), here.tolist(), strict=True))
            for found in reading_findings(parent, own, frames, f"The alignment of {parent.folder.path}"):
                yield found | {"episodes": [ids[id] for id in found["episodes"]]}
    elif kept.any() and (stated := store.spec.alignment) in ("into", "from"):
        is_known = store.spec.aligned_by and kept.all()  # release 0.1 did not look, and fetch looked at every episode
        shown = store.spec.evidence if is_known else shown_alignment(store.set.where(kept))
        if shown not in (None, stated):
            message = f"{subject} is {stated}, but its changes are best explained with {shown}."
            yield finding("alignment", message, f"If the actions are a step off, fetch again with --alignment {shown}.")
        yield from _bound_findings(store, store.set.where(kept), frames)


def _frame_findings(camera: str, ids: list[int], lengths: Array, views: list[View]) -> Iterator[Json]:
    blank = {episode: view.blank for episode, view in zip(ids, views, strict=True) if view.blank}
    if blank:
        first = next(iter(blank))
        message = (
            f"{camera!r} has {count(sum(map(len, blank.values())), 'blank frame')}, the first at episode {first}, "
            f"step {blank[first][0]}."
        )
        yield finding(
            "blank",
            message,
            f"Look with `rl-prep preview -o FILE.gif --episode {first}`. If the camera failed, {LEAVE_OUT}.",
            list(blank),
        )
    frozen = {
        episode: view.frozen
        for episode, length, view in zip(ids, lengths, views, strict=True)
        if view.frozen[0] >= max(min(FROZEN_FRAMES, length), 3)
    }
    if frozen:
        worst = max(frozen, key=frozen.__getitem__)
        message = (
            f"{camera!r} freezes in {count(len(frozen), 'episode')}: episode {worst} has {frozen[worst][0]} "
            f"identical frames from step {frozen[worst][1]}."
        )
        yield finding(
            "frozen",
            message,
            f"If the scene did move, the recording stalled: use --trim-end, or {LEAVE_OUT}.",
            list(frozen),
        )


def _looks_like_a_reset(view: View, following: View) -> bool:
    """Whether the last observation is much nearer to the next episode's first than to the one before it."""
    return bool(np.abs(view.last - following.first).mean() < 0.35 * np.abs(view.last - view.before_last).mean())


def episode_findings(dataset: Dataset, scanned: list[Scanned]) -> Iterator[Json]:
    episodes = dataset.set.episodes
    ids, lengths = episodes.ids.tolist(), episodes.lengths
    for name in scanned[0].views:
        views = [episode.views[name] for episode in scanned]
        if name in dataset.set.cameras:
            yield from _frame_findings(name, ids, lengths, views)
        if resets := [ids[at] for at in range(len(ids) - 1) if _looks_like_a_reset(views[at], views[at + 1])]:
            message = f"In {count(len(resets), 'episode')}, the last {name!r} looks like the next episode's first."
            yield finding(
                "reset_frame",
                message,
                "If the recorder saved it after the reset, fetch again with --trim-end 1.",
                resets,
            )
    limit = max(SHORT_ROWS, SHORT_SHARE * float(np.median(lengths)))
    if short := episodes.ids[lengths < limit].tolist():
        message = f"Very short, with under {limit:.0f} rows: {count(len(short), 'episode')}."
        yield finding("short", message, f"Check the episode and done columns that fetch chose, or {LEAVE_OUT}.", short)
