"""`merge`: a store that points to several others, and holds their episodes one after another.

It is flat. Of an input that is itself merged it takes over the pointers, and opens only the first of those stores.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, FolderError, OptionError
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import count, listing, shell_path, shell_word
from rl_prep.core.mixes import Own
from rl_prep.core.names import SOURCE, SOURCE_EPISODE
from rl_prep.core.options import Options, StrPath, as_path, option, parse_named
from rl_prep.core.progress import note, warn
from rl_prep.disk.episode_table import MIXED
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import MANIFEST, Parent, StoreManifest, array_digest, digest, read_manifest
from rl_prep.disk.specs import Earlier, LeftOut, MergeSpec, Origin, StoreSpec
from rl_prep.jobs.job import check_output, settle, start_job
from rl_prep.sets.joining import common_rate, merged_set
from rl_prep.sets.matching import Matching
from rl_prep.sets.origins import ORIGINS_FILE, Origins, copies, episode_keys
from rl_prep.sets.split import Selection
from rl_prep.sets.store import Store, find_store, open_parent, opened, parent_path

_ALIKE_LEVELS = 6  # the mean difference between two encodings of one frame, at a thumbnail's size


@dataclass(frozen=True, kw_only=True)
class MergeOptions(Options):
    rename: Mapping[str, str] | None = option(
        None, "Give a stream or a component another name.", list, parse=parse_named, metavar="OLD=NEW"
    )
    drop: Sequence[str] = option((), "A camera or column to leave out.", since=3)
    pad: bool = option(False, "Join unlike robots: fill vectors with zeros, and missing cameras with black.", since=3)
    pad_to: int | None = option(None, "With --pad, the width of the action and the state.", int, low=1, since=3)
    mix_rates: bool = option(False, "Join stores whose steps a second differ.", since=3)
    overwrite: bool = option(False, "Replace what rl-prep wrote in the output folder.", saved=False)


class _Input:
    """One of the command's folders, as a flat list of stores."""

    def __init__(self, path: Path, out: Path) -> None:
        self.path, self.store = path, find_store(Folder(path))
        self.own_path = Path(str(self.store.folder.path)).resolve()  # differs where it was given by a dataset
        store, self.is_flat = self.store, bool(self.store.merge and self.store.merge.is_flat)
        if self.is_flat and store.merge:
            self.merge, self.origins = store.merge, store.origins
            self.pointers = _moved(store.pointers, self.own_path, out.resolve())
            # It takes as many of its stores as show each stream.
            needed = 1 + max(
                (next(at for at, part in enumerate(own) if part) for own in self.merge.streams.values()), default=0
            )
            first = self.origins.table[: sum(self.merge.episodes[:needed])]
            sample = merged_set(
                [self.parent(at).set for at in range(needed)], self.merge.first(needed), store.spec, first
            )
        else:
            sample, self.origins = opened(store).set, store.origins.with_contents(store.chosen)
            self.pointers, self.merge = (
                [store.pointer(out)],
                MergeSpec(
                    sources=list(self.origins.names),
                    id_shifts=[0],
                    streams={name: [name] for name in sample.streams},
                    episodes=[len(sample.episodes)],
                    rates=[sample.fps] if sample.fps else [],
                ),
            )
        self.fps = store.spec.fps if self.is_flat else sample.fps
        added = (SOURCE, SOURCE_EPISODE) if SOURCE_EPISODE in sample.columns else ()
        self.sample = replace(sample, columns={name: own for name, own in sample.columns.items() if name not in added})
        ids, kept = self.origins.table["id"], store.selection.kept
        self.is_kept = np.ones(len(ids), bool) if kept is None else np.isin(ids, kept)
        self.is_val = np.isin(ids, store.selection.val)

    def parent(self, place: int) -> Store:
        folder = self.store.folder
        return (
            opened(open_parent(folder.path, folder.manifest, self.store.pointers[place]))
            if self.is_flat
            else self.store
        )

    def glimpse(self, episode: int, camera: str) -> Array:
        """The middle frame of the episode at that place, very small."""
        ends = np.cumsum(self.merge.episodes)
        place = int(ends.searchsorted(episode, "right"))
        own = self.parent(place).set
        rows = (own.episodes.starts + own.episodes.lengths // 2)[[episode - ends[place]]]
        name = self.merge.streams[camera][place]
        return own.cameras[name].at_size((8, 8), "stretch").take(rows).astype(int) if name else np.zeros(1)

    @property
    def left_out(self) -> list[LeftOut]:
        manifest = self.store.folder.manifest
        return manifest.left_out if self.is_flat and isinstance(manifest, StoreManifest) else []

    def is_merged_at(self, path: Path) -> bool:
        return self.is_flat and self.path.resolve() == self.own_path == path.resolve()

    def holds(self, other: "_Input") -> bool:
        ours, theirs = (episode_keys(one.origins.table[one.is_kept], "recording") for one in (self, other))
        stores = {(pointer.path, pointer.contents) for pointer in self.pointers}
        return all((own.path, own.contents) in stores for own in other.pointers) and bool(np.isin(theirs, ours).all())


def _moved(pointers: list[Parent], start: Path, out: Path) -> list[Parent]:
    if start == out:
        return pointers
    return [Parent(os.path.relpath(str(parent_path(start, own)), out), own.checksum, own.contents) for own in pointers]


def _command(inputs: Sequence[_Input], out: Path, options: MergeOptions) -> str:
    words = ["rl-prep merge", *(shell_path(one.path) for one in inputs), "-o", shell_path(out)]
    words += [f"--rename {shell_word('='.join(pair))}" for pair in (options.rename or {}).items()]
    words += [f"--drop {shell_word(name)}" for name in options.drop]
    words += ["--pad"] * options.pad + [f"--pad-to {options.pad_to}"] * bool(options.pad_to)
    return " ".join(words + ["--mix-rates"] * options.mix_rates + ["--overwrite"] * options.overwrite)


def _check_names(inputs: Sequence[_Input], options: MergeOptions) -> None:
    """What an earlier merge renamed or left out is still known, so that the same options serve day after day."""
    rename, streams = options.rename or {}, dict.fromkeys(name for one in inputs for name in one.sample.streams)
    known = {*streams, *(name for one in inputs for own in one.merge.streams.values() for name in own)}
    known |= {name for one in inputs for entry in one.left_out for name in entry.names}
    components = {name for one in inputs for column in one.sample.columns.values() for name in column.dimensions}
    renamed = [old for old, new in rename.items() if not {old, new} & components]
    for flag, names in (
        ("--rename", renamed),
        ("--drop", [name for name in options.drop if name not in rename.values()]),
    ):
        if unknown := [name for name in names if name not in known]:
            raise OptionError(f"No store has {unknown[0]!r}. Give {flag} one of: {listing(streams, 100)}.")
    for one in inputs:
        names = [rename.get(name, name) for name in one.sample.streams if name not in options.drop]
        if twice := [name for name in names if names.count(name) > 1]:
            raise OptionError(f"With --rename, {one.path} would have two streams named {twice[0]!r}.")


def _match(inputs: Sequence[_Input], out: Path, options: MergeOptions) -> Matching:
    """Asks, where the merge would lose what batches hold or would change what a step means."""
    _check_names(inputs, options)
    paths = [str(one.path) for one in inputs]
    labels = [path if paths.index(path) == at else f"{path} (again)" for at, path in enumerate(paths)]
    samples = {label: one.sample for label, one in zip(labels, inputs, strict=True)}
    pad = options.pad or bool(options.pad_to) or any(one.sample.padded for one in inputs)
    matching = Matching(samples, options.rename or {}, pad, options.pad_to)
    matching.match(options.drop)
    problems = [f"  {name}: {matching.unmatched[name]}." for name in matching.needed]
    rates = {rate: one.path for one in inputs for rate in one.merge.rates}
    was_asked = any(all(any(common_rate([rate, own]) for own in one.merge.rates) for rate in rates) for one in inputs)
    if not was_asked and not options.mix_rates:
        problems.append(f"  Steps a second: {listing(f'{path} has {rate:g}' for rate, path in rates.items())}.")
    if problems:
        settled = replace(options, drop=(*options.drop, *matching.needed), mix_rates=options.mix_rates or not was_asked)
        ways = ["without those streams"] * bool(matching.needed) + ["with steps of different lengths"] * (not was_asked)
        (padded := Matching(samples, options.rename or {}, True)).match(options.drop)
        can_pad = len(padded.needed) < len(matching.needed)
        raise DataError(
            "The stores do not agree:",
            *problems,
            *["To mix unlike robots, add --pad, which fills vectors with zeros and missing cameras with black."]
            * can_pad,
            f"Fetch them so that they do. Or to merge them {' and '.join(ways)}, run:",
            f"  {_command(inputs, out, settled)}",
        )
    return matching


def _id_shifts(inputs: Sequence[_Input]) -> list[int]:
    shifts, largest = [0], int(inputs[0].origins.table["id"].max())
    for ids in (one.origins.table["id"] for one in inputs[1:]):
        shifts.append(largest + 1 - min(int(ids.min()), 0))
        largest = shifts[-1] + int(ids.max())
    if largest >= 2**63:
        raise DataError(
            "The stores' episode ids are too large to be laid end to end. Fetch with --column episode=none."
        )
    return shifts


def _check_distinct(inputs: Sequence[_Input], origins: Origins, matching: Matching) -> None:
    owners = np.concatenate([np.full(one.is_kept.sum(), at) for at, one in enumerate(inputs)])
    places = np.concatenate([np.flatnonzero(one.is_kept) for one in inputs])
    cameras = [own for own in matching.streams.values() if all(own) and own[0] in inputs[0].sample.cameras]

    def look_alike(*episodes: int) -> bool:
        frames = ([inputs[owners[at]].glimpse(places[at], str(own[owners[at]])) for at in episodes] for own in cameras)
        return all(np.abs(one - other).mean() <= _ALIKE_LEVELS for one, other in frames)

    table = origins.table[np.concatenate([one.is_kept for one in inputs])]
    found = [pair for *pair, is_certain in copies(table, owners) if is_certain or look_alike(pair[0][0], pair[1][0])]
    if not found:
        return
    later, earlier = (np.concatenate(side) for side in zip(*found, strict=True))
    one, other, twice = inputs[owners[later[0]]], inputs[owners[earlier[0]]], later[owners[later] == owners[later[0]]]
    ids = one.origins.table["id"]
    repeated, rest = ids[places[twice]], ids_text(np.setdiff1d(ids[one.is_kept], ids[places[twice]]))
    new = shell_path(f"{one.path}-new")
    raise DataError(
        f"Episodes {listing(ids_text(repeated).split(','))} of {one.path} are also in {other.path}, so they would "
        "be in the merge twice, and could be on both sides of a split.",
        f"Fetch it with --episodes {rest}, or merge what this makes: `rl-prep build-windows {shell_path(one.path)} "
        f"-o {new} --episodes {rest}`."
        if rest
        else f"Leave out {one.path}, which adds nothing.",
    )


def _check_unchanged(inputs: Sequence[_Input]) -> None:
    """A store that was overwritten and is now given again would stand for both its old episodes and its new ones."""
    given = {one.pointers[0].path for one in inputs if not one.is_flat}
    for one in inputs:
        for place in (at for at, pointer in enumerate(one.pointers) if pointer.path in given):
            one.parent(place)


def _flattened(inputs: Sequence[_Input], matching: Matching, shifts: list[int], sources: Sequence[str]) -> MergeSpec:
    """What each input says of its own stores, carried through what this merge does to the input."""
    merge = MergeSpec(
        sources=list(sources), id_shifts=[], streams={}, dimensions=matching.dimensions, widths=matching.widths
    )
    for one, shift in zip(inputs, shifts, strict=True):
        merge.id_shifts += [shift + own for own in one.merge.id_shifts]
        merge.episodes += one.merge.episodes
    for name, own in matching.streams.items():
        merge.streams[name], places = [], []
        for one, part, outer in zip(inputs, own, matching.places.get(name, [()] * len(inputs)), strict=True):
            merge.streams[name] += one.merge.streams[part] if part else [None] * len(one.pointers)
            inner = one.merge.places.get(part or "", [()] * len(one.pointers))
            places += [tuple(outer[at] for at in moved) if outer and moved else moved or outer for moved in inner]
        if any(places):
            merge.places[name] = places
    merge.rates = list(dict.fromkeys(rate for one in inputs for rate in one.merge.rates))
    return merge


def _padded(inputs: Sequence[_Input], matching: Matching, origins: Origins) -> dict[str, list[Own]]:
    """From what each input has of each stream, to what each source has."""
    before = np.concatenate([one.origins.table["source"] for one in inputs])
    owners = np.repeat(np.arange(len(inputs)), [len(one.origins.table) for one in inputs])
    sources, padded = np.unique(np.stack([owners, before, origins.table["source"]], 1), axis=0).tolist(), {}
    for name, owns in matching.owns.items():
        found: dict[int, Own] = {}
        for at, old, new in sources:
            earlier = inputs[at].sample.padded.get(matching.streams[name][at] or "")
            if found.setdefault(new, own := earlier[old] if earlier else owns[at]) != own:
                raise DataError(
                    f"Episodes of {origins.names[new]} come with two kinds of {name!r}, and a source has one "
                    "scaling and one mask. Edit its parts in the same way, or fetch them into stores of their own."
                )
        padded[name] = [found[source] for source in range(len(origins.names))]
    return padded


def _spec(inputs: Sequence[_Input], matching: Matching, origins: Origins) -> StoreSpec:
    specs, state = [one.store.spec for one in inputs], None
    if matching.pad or any(spec.state is not None for spec in specs):
        states = [one.sample.state for one in inputs]
        state = next((name for name, own in matching.streams.items() if own == states), "")
    actions = max(spec.num_actions or 0 for spec in specs)
    return StoreSpec(
        episodes=sum(spec.episodes for spec in specs),
        rows=sum(spec.rows for spec in specs),
        alignment=specs[0].alignment if len({spec.alignment for spec in specs}) == 1 else MIXED,
        num_actions=actions if actions and "action" in matching.roles else None,
        roles=matching.roles,
        state=state,
        columns=[],
        cameras=[],
        padded=_padded(inputs, matching, origins),
        fps=common_rate([one.fps for one in inputs]),
    )


def _selection(inputs: Sequence[_Input], ids: Array) -> Selection:
    is_kept, is_val = np.concatenate([one.is_kept for one in inputs]), np.concatenate([one.is_val for one in inputs])
    if not is_kept.all():
        note(f"Keeping the choice of {int(is_kept.sum()):,} of {count(len(ids), 'episode')}.")
    if is_val.any():
        unsplit = [one.path for one in inputs if not one.is_val.any()]
        rest = f" Those of {listing(unsplit, 3)} are all in training, since it has no split." if unsplit else ""
        note(f"Keeping the split, with {count(int(is_val.sum()), 'episode')} in validation.{rest}")
    return Selection(None if is_kept.all() else ids[is_kept], np.sort(ids[is_val]))


def _left_out(inputs: Sequence[_Input], matching: Matching, options: MergeOptions) -> list[LeftOut]:
    reasons = {name: entry.reason for one in inputs for entry in one.left_out for name in entry.names}
    for reason, names in _by_reason({name: why for name, why in matching.unmatched.items() if name not in reasons}):
        warn(f"Leaving out {listing(names, 40)}: {reason}.")
    reasons = matching.unmatched | dict.fromkeys(options.drop, "you said so") | reasons
    return [LeftOut(kind="array", names=names, reason=reason) for reason, names in _by_reason(reasons)]


def _by_reason(reasons: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    return [(why, [name for name in reasons if reasons[name] == why]) for why in dict.fromkeys(reasons.values())]


def _earlier(grown: _Input, merge: MergeSpec, spec: StoreSpec, overwrite: bool) -> list[Earlier]:
    """The states of a store that grows in place. What was made from them still opens, if they are read as before."""
    parents, before = len(grown.pointers), grown.store.spec

    def reading(merge: MergeSpec, spec: StoreSpec) -> list[object]:
        own = merge.first(parents)
        places = {name: moved for name, moved in own.places.items() if any(moved)}
        return [own.streams, places, own.dimensions, own.widths, spec.roles, spec.state, [*spec.padded]]

    if reading(merge, spec) == reading(grown.merge, before):
        return [*grown.merge.earlier, Earlier(parents=parents, **before.counts)]
    if not overwrite:
        raise FolderError(
            f"This would change the streams of {grown.path} or their components, so what was built or derived from it "
            "would no longer open. Choose another folder, or add --overwrite."
        )
    return []


def _is_merged_by_release_2(out: Path, inputs: Sequence[_Input], options: MergeOptions) -> bool:
    found = read_manifest(out) if (out / MANIFEST).exists() and not options.overwrite else None
    if not (isinstance(found, StoreManifest) and found.merge and not found.merge.is_flat):
        return False
    stores = [(pointer.path, pointer.checksum) for one in inputs for pointer in one.pointers]
    return stores == [(own.path, own.checksum) for own in found.parents] and found.options == options.saved()


def _check_output(out: Path, inputs: Sequence[_Input]) -> None:
    """Only a folder that is replaced could be read by a store behind an input, so only then are all those opened."""
    check_output(out, [one.path for one in inputs])
    if (out / MANIFEST).exists():
        check_output(out, [path for one in inputs for path in one.store.paths])


def merge(
    stores: Iterable[StrPath],
    out: StrPath,
    *,
    rename: Mapping[str, str] | None = None,
    drop: Sequence[str] = (),
    pad: bool = False,
    pad_to: int | None = None,
    mix_rates: bool = False,
    overwrite: bool = False,
) -> Path:
    """Join the episodes of stores, datasets or compact shards, without copying them. Returns `out`.

    Each keeps its split and its choice of episodes. `out` may be a merged store among `stores`, which then grows.
    """
    options = MergeOptions(
        rename=rename or None, drop=drop, pad=pad, pad_to=pad_to, mix_rates=mix_rates, overwrite=overwrite
    )
    paths = [] if isinstance(stores, str | os.PathLike) else [as_path("Each store", path) for path in stores]
    if len(paths) < 2:
        raise OptionError("A merge takes a list of at least two stores.")
    settle(out := as_path("out", out))
    inputs = [_Input(path, out) for path in paths]
    grown = next((one for one in inputs if one.is_merged_at(out)), None)
    if grown:
        inputs = [grown, *(one for one in inputs if one is not grown and not grown.holds(one))]
        check_output(out, [path for one in inputs[1:] for path in one.store.paths])
    else:
        _check_output(out, inputs)
    if len(inputs) == 1 or _is_merged_by_release_2(out, inputs, options):
        note(f"{out} already holds these stores. Nothing to do.")
        return out
    _check_unchanged(inputs)
    matching, shifts = _match(inputs, out, options), _id_shifts(inputs)
    origins = Origins.joined([one.origins for one in inputs], shifts)
    _check_distinct(inputs, origins, matching)
    joining, selection = _flattened(inputs, matching, shifts, origins.names), _selection(inputs, origins.table["id"])
    spec, pointers = _spec(inputs, matching, origins), [pointer for one in inputs for pointer in one.pointers]
    rows = [[pointer.contents for pointer in pointers], joining.first(len(pointers)), spec.roles, spec.state]
    spec.fingerprint = digest([*rows, array_digest(origins.table), *selection.key, *filter(None, [spec.padded])])
    joining.earlier = _earlier(grown, joining, spec, overwrite) if grown else []
    robots = {one.store.folder.manifest.source.robot_type for one in inputs}
    robot = robots.pop() if len(robots) == 1 else None
    manifest = StoreManifest(
        format_version=3,
        source=Origin(name=listing(origins.names), format="merged", fingerprint=spec.fingerprint, robot_type=robot),
        options=options.saved(),
        store=spec,
        parents=pointers,
        merge=joining,
        left_out=_left_out(inputs, matching, options),
    )
    key = digest(["merge", [pointer.path for pointer in pointers], spec.fingerprint, joining.rates])
    with start_job(out, key, overwrite or bool(grown), "merge") as job:
        if job and grown and read_manifest(out).checksum != grown.store.link.checksum:
            raise FolderError(f"Another command changed {out} meanwhile. Run this one again.")
        if job:
            job.space.save(ORIGINS_FILE, origins.table)
            selection.save(job.space)
            job.finish(manifest)
    return out
