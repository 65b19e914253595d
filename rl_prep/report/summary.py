"""What `inspect` tells about a folder, as JSON-ready values."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress

import msgspec
import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.ids import ids_text
from rl_prep.core.names import SOURCE
from rl_prep.core.options import StrPath
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import CompactManifest, ExportManifest, ReadyMadeManifest, StoreManifest
from rl_prep.disk.specs import Counts
from rl_prep.remote.address import Address, Place
from rl_prep.report.column_findings import column_findings, still_findings
from rl_prep.report.duplicates import duplicate_findings
from rl_prep.report.episode_table import episode_table
from rl_prep.report.findings import episode_findings, reading_findings
from rl_prep.report.histograms import column_histogram, histogram
from rl_prep.report.motion import motion_findings
from rl_prep.report.scan import Scanned, scan
from rl_prep.report.scores import score_figures
from rl_prep.report.statistics import column_statistics
from rl_prep.sets.dataset import Dataset, open_dataset
from rl_prep.sets.idle import moving_rows
from rl_prep.sets.scaling import SCALING_FILE, saved_scaling


def _overview(folder: Folder, counts: Counts) -> Json:
    """What is known without reading the data."""
    manifest, (files, size) = folder.manifest, folder.size
    facts: Json = {"kind": manifest.kind, "format_version": manifest.format_version, "source": manifest.source}
    facts |= {"files": files, "bytes": size, "episodes": counts.episodes, "rows": counts.rows}
    facts |= {"alignment": counts.alignment, "num_actions": counts.num_actions}
    if not isinstance(manifest, StoreManifest | ExportManifest):
        facts["selection"] = manifest.selection
    if SCALING_FILE in manifest.files:
        facts["scaling"] = saved_scaling(folder).columns
    if isinstance(manifest, CompactManifest | ReadyMadeManifest):
        facts["batches"] = manifest.batches
    if isinstance(manifest, ReadyMadeManifest):
        facts["keys"] = manifest.keys
    if manifest.source.commit:
        facts["source"] = msgspec.to_builtins(manifest.source) | {"subdir": manifest.source.subdir}
    return dict(msgspec.json.decode(msgspec.json.encode(facts)))


def _histograms(dataset: Dataset, train: EpisodeSet, columns: Json) -> Json:
    found = {
        f"{role}s": column_histogram(train, name, columns[name])
        for role, name in train.roles.items()
        if role != "terminal" and name not in train.padded
    }
    if names := dataset.recipe.label_names:
        labels = dataset.natural_samples("train").table(["labels"])["labels"]
        each = zip(names, labels.reshape(len(labels), -1).T, strict=True)
        bins = [{"dimension": name} | entry for name, values in each for entry in histogram(values)]
        found["labels"] = bins if labels.ndim > 1 else histogram(labels)
    return found


@dataclass(frozen=True)
class _Robot:
    """A source of a padded mix, or else all the episodes."""

    set: EpisodeSet
    columns: Json  # the statistics, of all its episodes if none is in training
    val: EpisodeSet | None
    scanned: list[Scanned]

    @classmethod
    def of(cls, dataset: Dataset, chosen: EpisodeSet, frames: bool) -> "_Robot":
        is_val = np.isin(chosen.episodes.ids, dataset.val_ids)
        train = chosen if is_val.all() else chosen.where(~is_val)
        columns = {name: column_statistics(train, name, dataset.seed) for name in chosen.columns}
        val = chosen.where(is_val) if is_val.any() else None
        return cls(chosen, columns, val, scan(chosen, list(chosen.cameras) if frames else []))

    def findings(self, source: str) -> Iterator[Json]:
        chosen, episodes = self.set, self.set.episodes
        moving = moving_rows(chosen, episodes) if chosen.state else _between_rests(episodes, self.scanned)
        told = {name: own for name, own in self.columns.items() if not (source and name == SOURCE)}
        for found in (
            *column_findings(chosen, self.val, told),
            *still_findings(chosen, self.columns, self.scanned),
            *episode_findings(chosen, moving, self.scanned),
            *motion_findings(chosen, moving, self.scanned),
        ):
            yield found | {"source": source, "message": f"In {source}: {found['message']}"} if source else found


def _between_rests(episodes: Episodes, scanned: list[Scanned]) -> tuple[Array, Array]:
    """Without a state, an episode is idle at an end for as long as all its cameras stand still."""
    starts, stops = episodes.starts.copy(), episodes.stops.copy()
    for at, (episode, length) in enumerate(zip(scanned, episodes.lengths.tolist(), strict=True)):
        runs = [view.frozen for view in episode.views.values()]
        first = min((own.get(0, 1) for own in runs), default=1)
        last = min((next((n for step, n in own.items() if step + n == length), 1) for own in runs), default=1)
        starts[at], stops[at] = starts[at] + first - 1, stops[at] - last + 1 if first < length else stops[at] - 1
    return starts, stops


def _findings(
    dataset: Dataset, robots: Mapping[str, _Robot], scanned: list[Scanned], frames: bool, path: Place
) -> Json:
    findings = [
        *reading_findings(dataset.store, np.isin(dataset.store.set.episodes.ids, dataset.set.episodes.ids), frames),
        *(found for source, robot in robots.items() for found in robot.findings(source)),
        *duplicate_findings(dataset, scanned),
    ]
    local = "FOLDER" if isinstance(path, Address) else str(path.resolve() if path.name in ("", "..") else path)
    for found in (found for found in findings if "edit" in found):
        found["command"] = shlex.join(["rl-prep", "edit", local, "-o", f"{local}-edited", *found.pop("edit")])
    return {"findings": findings, "exclude": ids_text(id for finding in findings for id in finding["exclude"])}


def _cameras(dataset: Dataset, scanned: list[Scanned]) -> Json:
    in_train = ~np.isin(dataset.set.episodes.ids, dataset.val_ids)
    cameras = {}
    for name, camera in dataset.set.cameras.items():
        cameras[name] = {"channels": camera.channels, "sizes": camera.sizes, "stored_as": sorted(camera.kinds)}
        sums = [one.views[name].sums for one in compress(scanned, in_train) if name in one.views]
        if camera.is_depth:
            cameras[name]["depth"] = True
        elif sums:
            pixels, total, squares = np.array(sums, np.float64).sum(0)
            deviation = np.sqrt(np.maximum(squares / pixels - (total / pixels) ** 2, 0))
            cameras[name] |= {"mean": (total / pixels).tolist(), "std": deviation.tolist()}
    return cameras


def _sources(robots: Mapping[str, _Robot]) -> Json:
    sources = {
        source: {"episodes": len(own.set.episodes), "cameras": list(own.set.cameras), "columns": own.columns}
        for source, own in robots.items()
    }
    return {} if "" in robots else {"sources": sources}


def inspect(path: StrPath | Address, *, frames: bool = True, score: str | None = None) -> Json:
    """What a folder holds and what is wrong with its episodes, as `rl-prep inspect --json` prints it.

    Statistics come from the training split. Counts and findings cover every kept episode. `frames=False` skips
    decoding, and with it the checks on frames. `score` names a column to compare with a critic set's labels.
    """
    folder = Folder(path)
    if isinstance(folder.manifest, ReadyMadeManifest) and score is None:
        return _overview(folder, folder.manifest.origin) | {"findings": [], "exclude": ""}
    dataset = open_dataset(folder.path if isinstance(folder.path, Address) else path)
    scored = {} if score is None else {"score": score_figures(dataset, score)}
    episodes, train = dataset.set.episodes, dataset.split("train")
    robots = {source: _Robot.of(dataset, own, frames) for source, own in dataset.set.robots().items()}
    by_id = {id: one for own in robots.values() for id, one in zip(own.set.episodes.ids, own.scanned, strict=True)}
    scanned, columns = [by_id[id] for id in episodes.ids], robots[""].columns if "" in robots else {}
    columns = columns or {name: column_statistics(train.set, name, dataset.seed) for name in train.set.columns}
    lengths, store, source = episodes.lengths, dataset.store.spec, dataset.store.folder.manifest
    return {
        **{key: fact for key, fact in _overview(dataset.store.folder, dataset.store.spec).items() if key != "scaling"},
        **_overview(folder, dataset.store.spec),
        "episodes": len(episodes),
        "rows": int(lengths.sum()),
        "lengths": {
            "min": int(lengths.min()),
            "median": float(np.median(lengths)),
            "mean": float(lengths.mean()),
            "max": int(lengths.max()),
        },
        "terminations": int(episodes.terminal.sum()),
        "timeouts": int((~episodes.terminal).sum()),
        "parents": [str(parent.folder.path) for parent in dataset.store.parents],
        "fps": dataset.set.fps,
        "aligned_by": store.aligned_by,
        "mapping": source.mapping if isinstance(source, StoreManifest) else {},
        "left_out": msgspec.to_builtins(source.left_out if isinstance(source, StoreManifest) else []),
        "val_episodes": dataset.val_ids.tolist(),
        "roles": dict(dataset.set.roles),
        "cameras": _cameras(dataset, scanned),
        "state": dataset.set.state,
        "columns": columns,
        "histograms": _histograms(dataset, train.set, columns),
        "episode_table": episode_table(dataset),
        **_sources(robots),
        **_findings(dataset, robots, scanned, frames, folder.path),
        **scored,
    }
