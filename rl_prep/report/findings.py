"""Things in the data that often spoil a training run, each with its remedy."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.messages import count
from rl_prep.disk.manifest import StoreManifest
from rl_prep.report.scan import FROZEN_FRAMES, Scanned, View
from rl_prep.sets.alignment import shown_alignment
from rl_prep.sets.jumps import Jumps
from rl_prep.sets.store import Store
from rl_prep.sources.options import as_flags
from rl_prep.sources.roles import FLAGS, usual_roles

SHORT_ROWS, SHORT_SHARE = 3, 0.1

LEAVE_OUT = "leave those episodes out with --exclude"


def finding(
    kind: str, message: str, remedy: str, episodes: Sequence[int] | Mapping[int, int] = (), columns: Sequence[str] = ()
) -> Json:
    """`episodes` are ids, each with the step to look at, or else with 0. `exclude` has those that must go."""
    steps = episodes if isinstance(episodes, Mapping) else dict.fromkeys(episodes, 0)
    places = {"episodes": list(steps), "steps": list(map(int, steps.values())), "exclude": list(steps)}
    return {
        "kind": kind,
        "message": message,
        "remedy": remedy,
        **places,
        **({"columns": list(columns)} if columns else {}),
    }


def cut_flags(episodes: Episodes, cuts: Iterable[tuple[int, int, int]]) -> list[str]:
    """For `edit`, from the places of episodes, each with the steps at which a fault starts and stops."""
    joined: list[list[int]] = []
    for at, start, stop in sorted(cuts):
        if joined and joined[-1][0] == at and start <= joined[-1][2]:
            joined[-1][2] = max(joined[-1][2], stop)
        else:
            joined.append([at, start, stop])
    return ["--cut", ",".join(f"{episodes.ids[at]}:{start}:{stop}" for at, start, stop in joined)]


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
    """For each fetched store behind this one that has `kept` episodes, which is a mask over the store's own.

    What lies behind an edit is passed over: its episodes are other ones, and may have been cut to mend just this.
    """
    if store.edit:
        return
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


def _blank_findings(camera: str, ids: list[int], views: list[View]) -> Iterator[Json]:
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
            f"Look with `rl-prep view`. If the camera failed, {LEAVE_OUT}.",
            {episode: steps[0] for episode, steps in blank.items()},
        )


def _frozen_findings(camera: str, episodes: Episodes, moving: tuple[Array, Array], views: list[View]) -> Iterator[Json]:
    """Frames that stand still where the state rests before or after its moves show only that it does."""
    runs = [
        (length, step, int(episodes.ids[at]), at)
        for at, view in enumerate(views)
        for step, length in view.frozen.items()
        if moving[0][at] == moving[1][at]
        or min(episodes.starts[at] + step + length, moving[1][at]) - max(episodes.starts[at] + step, moving[0][at])
        >= min(length, FROZEN_FRAMES)
    ]
    if runs:
        length, step, worst, _ = max(runs, key=lambda run: run[0])
        ids = episodes.first_steps(np.array([episodes.starts[at] + first for _, first, _, at in runs]))
        message = (
            f"{camera!r} freezes in {count(len(ids), 'episode')}: episode {worst} has {length} identical frames "
            f"from step {step}."
        )
        remedy = f"If the scene did move, the recording stalled: {LEAVE_OUT}, or take out only those rows:"
        cuts = [(at, step + 1, step + length) for length, step, _, at in runs]
        yield finding("frozen", message, remedy, ids) | {"edit": cut_flags(episodes, cuts)}


def _looks_like_a_reset(view: View, following: View) -> bool:
    """Whether the last observation is much nearer to the next episode's first than to the one before it."""
    return bool(np.abs(view.last - following.first).mean() < 0.35 * np.abs(view.last - view.before_last).mean())


def episode_findings(chosen: EpisodeSet, moving: tuple[Array, Array], scanned: list[Scanned]) -> Iterator[Json]:
    episodes = chosen.episodes
    ids, lengths = episodes.ids.tolist(), episodes.lengths
    for name in scanned[0].views:
        views = [episode.views[name] for episode in scanned]
        if name in chosen.cameras:
            yield from _blank_findings(name, ids, views)
            yield from _frozen_findings(name, episodes, moving, views)
        suspects = (at for at in range(len(ids) - 1) if _looks_like_a_reset(views[at], views[at + 1]))
        if resets := {ids[at]: lengths[at] - 1 for at in suspects}:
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
