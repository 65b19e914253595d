"""`export`: write a store or a dataset for other programs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.messages import count, listing, shell_path
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import note, warn
from rl_prep.disk.folder import size_faults
from rl_prep.disk.images import Loss, describe_loss
from rl_prep.disk.manifest import MANIFEST, ExportedSplit, ExportManifest, digest, read_manifest
from rl_prep.disk.workspace import replacing
from rl_prep.exporting.lerobot_set import write_set
from rl_prep.exporting.options import ExportOptions
from rl_prep.exporting.parquet import file_groups, write_rows
from rl_prep.exporting.pictures import JPEG_QUALITY
from rl_prep.exporting.request import Request
from rl_prep.exporting.video import Filmed
from rl_prep.jobs.engine import Engine, open_engine
from rl_prep.jobs.job import Job, Task, check_output, explaining, start_job
from rl_prep.remote.address import Address, as_place
from rl_prep.remote.connect import read_small
from rl_prep.sets.split import Selection
from rl_prep.sharing.export_card import export_card
from rl_prep.sharing.markdown import CARD, is_unedited


def _write_tables(job: Job, engine: Engine, request: Request) -> list[dict[str, Loss]]:
    tasks = []
    for split, table in request.tables.items():
        for number, episodes in enumerate(groups := file_groups(table, request.fields)):
            call = partial(
                write_rows, request, split, episodes, f"data/{split}-{number:05d}-of-{len(groups):05d}.parquet"
            )
            tasks.append(Task(f"rows-{split}-{number}", int(table.lengths[episodes].sum()), call))
    return msgspec.convert(job.run(engine, "Writing steps", "rows", tasks), list[dict[str, Loss]])


def _about_video(name: str, files: list[Filmed], rows: int) -> str:
    losses = [file.loss for file in files if file.loss]
    copied, encoded = (sum(file.frames for file in files if bool(file.loss) == kind) for kind in (False, True))
    told = [f"Copied {count(copied, 'frame')} of {name!r} packet for packet."] * bool(copied)
    if (extra := copied + encoded - rows) > 0:
        told.append(f"Of those, {extra:,} lie outside the episodes, and are there for decoding.")
    if any(loss.frames for loss in losses):
        told.append(f"Encoded {name!r} as H.264. {describe_loss(losses)} `--codec png` loses nothing.")
    elif encoded:
        told.append(f"Encoded {count(encoded, 'frame')} of {name!r} without loss.")
    return " ".join(told)


def _write(job: Job, engine: Engine, request: Request) -> Iterator[str]:
    """Gives a sentence on each camera whose frames went through a codec, or may have."""
    filmed: dict[str, list[Filmed]] = {}
    losses = [] if request.options.is_lerobot else _write_tables(job, engine, request)
    for split in request.tables if request.options.is_lerobot else ():
        videos, own = write_set(job, engine, request, split)
        filmed, losses = {name: filmed.get(name, []) + files for name, files in videos.items()}, losses + own
    yield from (_about_video(name, files, len(request.whole)) for name, files in filmed.items())
    for name in losses[0]:
        if any(table[name].frames for table in losses):
            yield f"{name!r} is JPEG of quality {JPEG_QUALITY}. {describe_loss([table[name] for table in losses])}"


def _check_unchanged(out: Path) -> None:
    """Other programs write into an export, as LeRobot does when it records more. Mending it would undo that."""
    if (out / MANIFEST).exists() and isinstance(manifest := read_manifest(out), ExportManifest):
        faults = size_faults(out, manifest.files)
        if changed := [name for name in faults if (out / name).exists()]:
            raise FolderError(
                f"{out} was changed after it was exported: {listing(changed, 3)}. Add --overwrite to replace those "
                "files, or choose another folder."
            )


def _write_card(out: Path) -> None:
    """It is there to be edited, so the manifest does not list it."""
    found, manifest = read_small(out / CARD) or b"", read_manifest(out)
    assert isinstance(manifest, ExportManifest)
    if is_unedited(found, "") and (card := export_card(manifest, out)) != found:
        with explaining(out), replacing(out / CARD) as file:
            file.write(card)


def _advise(request: Request, path: Path | Address) -> None:
    for message in request.warnings():
        warn(message)
    if request.options.link and not all(camera.is_decoded for camera in request.whole.set.cameras.values()):
        shards = shell_path(f"{path}-compact")
        note(
            "Training will decode frames as it goes. To decode them once, at the policy's size, link to what this "
            f"makes: `rl-prep shard {shell_path(path)} -o {shards} --compact --resize 224`."
        )


def export(path: StrPath | Address, out: StrPath, **options: Any) -> Path:
    """Write episodes as a LeRobot data set or as Parquet, as `format="lerobot"` or `"parquet"` says. Returns `out`.

    The options are those of `rl-prep export`, with underscores. Calling it again resumes an interrupted job.
    """
    chosen, path, out = ExportOptions.of(options), as_place("path", path), as_path("out", out)
    if chosen.link and isinstance(path, Address):
        raise OptionError(f"--link needs a folder on this machine. Download {path} with `rl-prep fetch` first.")
    request = Request(path, chosen)
    dataset, store = request.dataset, request.dataset.store
    check_output(out, dataset.paths)
    if not chosen.overwrite:
        _check_unchanged(out)
    request.check()
    parents = [store.pointer(out)] if chosen.link else []
    key = digest(["export", dataset.fingerprint, store.link.checksum, chosen.changed(), parents])
    with open_engine(chosen) as engine, start_job(out, key, chosen.overwrite, "export") as job:
        if job:
            for message in (changes := [*request.changes(), *_write(job, engine, request)]):
                note(message)
            _advise(request, path)
            if chosen.link:
                Selection(dataset.set.episodes.ids, np.sort(dataset.val_ids)).save(job.space)
            job.finish(
                ExportManifest(
                    format_version=3,
                    source=store.folder.manifest.source,
                    options=chosen.changed(),
                    layout=str(chosen.format),
                    fps=request.fps or dataset.set.fps,
                    fit=request.fit,
                    fields=request.fields,
                    splits={name: ExportedSplit(len(own.episodes), len(own)) for name, own in request.tables.items()},
                    origins=store.first_sources,
                    changes=changes,
                    parents=parents,
                )
            )
    _write_card(out)
    return out
