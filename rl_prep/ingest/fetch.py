"""`fetch`: draft a mapping for a source, ask what is not known, and write the store."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

import msgspec

from rl_prep.core.errors import OptionError
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import quiet
from rl_prep.disk.manifest import MANIFEST, StoreManifest, digest, read_manifest
from rl_prep.ingest.asking import Call
from rl_prep.ingest.leftovers import account_for_files, ignore
from rl_prep.ingest.prepared import download
from rl_prep.ingest.reading import Reading
from rl_prep.ingest.store import links, write_store
from rl_prep.jobs.engine import Engine, Threads, open_engine
from rl_prep.jobs.job import check_output, start_job
from rl_prep.remote.address import as_address, is_address, is_on_hub
from rl_prep.sources.account import accounting
from rl_prep.sources.formats.registry import open_source
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.bucket import BucketFiles, downloads_for
from rl_prep.sources.places.folder import LocalFiles
from rl_prep.sources.places.in_memory import on_disk
from rl_prep.sources.places.remote import RemoteSource
from rl_prep.sources.questions import Asked


@overload
def fetch(source: Any, out: StrPath | None = None, *, plan: Literal[True], **options: Any) -> str: ...
@overload
def fetch(source: Any, out: StrPath, **options: Any) -> Path: ...
def fetch(source: Any, out: StrPath | None = None, **options: Any) -> Path | str:
    """Read episodes into a store, and return `out`. With `plan=True`, return their mapping as TOML instead.

    `source` is a Hub id or URL, a bucket's address, a folder, a file, a `datasets.Dataset`, or any iterable of episodes
    that are dicts of arrays. The options are those of `rl-prep fetch`, with underscores. Calling it again resumes an
    interrupted job.
    """
    chosen, is_named = FetchOptions.of(options), isinstance(source, str | os.PathLike)
    if out is None and not chosen.plan:
        raise OptionError("Name the folder to write with -o, or add --plan to only see how the source would be read.")
    call = Call(os.fspath(source) if is_named else None, None if out is None else as_path("out", out), chosen)
    if call.out and not chosen.plan:
        check_output(call.out, [local] if is_named and (local := _on_this_machine(source)) else [])
    with ExitStack() as stack:
        if not is_named:
            near = call.out.absolute().parent if call.out and not chosen.plan else Path(tempfile.gettempdir())
            source = stack.enter_context(on_disk(source, chosen.split, near))
            call = replace(call, options=replace(chosen, split=None))
        out = None if chosen.plan else call.out
        downloads = stack.enter_context(downloads_for(out))
        if out is None:
            return _plan(*_open_files(source, call.options.with_mapping(), None, downloads), call)
        engine = stack.enter_context(open_engine(chosen))
        while True:
            try:
                _fetch(*_open_files(source, call.options.with_mapping(), out, downloads), out, engine)
                return out
            except Asked as asked:
                call = replace(call, options=call.options.with_entries(call.ask(asked.questions[0])))


def _on_this_machine(source: StrPath) -> Path | None:
    path = os.path.expanduser(source)  # before Path, which would turn ./~data into the home of the user `data`
    return Path(path) if os.path.exists(path) else None


def _open_files(
    source: StrPath, options: FetchOptions, out: Path | None, downloads: Path
) -> tuple[Files, FetchOptions]:
    """The source's files, and the options with whatever a Hub address adds. A path that exists wins over a Hub id."""
    if local := _on_this_machine(source):
        if options.revision:
            raise OptionError(
                f"--revision is for the Hub, but {source} is a path on this machine. Leave it out, or give a URL."
            )
        return LocalFiles(local, options.subdir), options
    if is_address(source) and not is_on_hub(str(source)):
        return BucketFiles(as_address("source", source), options, out, downloads), options
    from huggingface_hub import constants

    from rl_prep.remote.hub_address import parse_address
    from rl_prep.sources.places.hub import HubFiles

    repo, said = parse_address(os.fspath(source), constants.ENDPOINT)
    for name, value in said.items():
        if getattr(options, name) not in (None, value):
            raise OptionError(
                f"The address gives {name} {value!r}, but --{name} is {getattr(options, name)!r}. Give only one."
            )
    options = replace(options, **said)  # type: ignore[arg-type]
    return HubFiles(repo, options, out), options


def _reading(files: Files, options: FetchOptions) -> Reading:
    ignore(files, options.ignore)
    return Reading(open_source(files, options), options)


def _job_key(out: Path, fingerprint: str, reading: Reading) -> str:
    """A finished store of these files and options keeps its key, so that it stands whichever release wrote it."""
    changed = reading.options.changed()
    found = read_manifest(out) if (out / MANIFEST).exists() and not reading.options.overwrite else None
    if isinstance(found, StoreManifest) and not found.parents:
        earlier = FetchOptions.of(found.options).changed()
        if found.source.fingerprint == fingerprint and digest(earlier) == digest(changed):
            return found.job
    units = [(unit.file, [part.id for part in unit.parts if reading.by_part]) for unit in reading.units]
    return digest(["fetch", fingerprint, units, changed])


def _fetch(files: Files, options: FetchOptions, out: Path, engine: Engine) -> None:
    if isinstance(files, RemoteSource) and files.is_prepared:
        download(files.address, out, options)
        return
    with accounting() as left_out:
        reading = _reading(files, options)
        files, inputs = reading.source.files, reading.inputs
        questions = [*reading.draft.questions, *account_for_files(reading, inputs)]
        if questions and not (out / MANIFEST).exists():  # before the source is hashed, which can take long
            raise Asked(*questions)
        fingerprint = files.fingerprint(inputs, engine)
        with start_job(out, _job_key(out, fingerprint, reading), options.overwrite, "fetch") as job:
            if job and questions:
                raise Asked(*questions)
            if job:
                files.check_room(inputs)
                store = write_store(job, engine, reading, fingerprint)
                origin = files.origin(reading.layout.title, fingerprint)
                origin.robot_type = reading.source.robot_type
                job.finish(
                    StoreManifest(
                        format_version=3 if job.linked else store.format_version,
                        source=origin,
                        options=options.saved(),
                        store=store,
                        mapping=msgspec.to_builtins(reading.layout.mapping),
                        left_out=left_out,
                        linked=links(job, reading, store, out),
                    )
                )


def _plan(files: Files, options: FetchOptions, call: Call) -> str:
    """What the format does not state is tested on the first parts, in a folder that is then thrown away."""
    if isinstance(files, RemoteSource) and files.is_prepared:
        raise OptionError(f"rl-prep wrote {files.label}, so it has no mapping to plan. Fetch it without --plan.")
    with accounting(), tempfile.TemporaryDirectory(prefix="rl-prep-plan-") as folder:
        try:
            reading = _reading(files, options)
        except Asked as asked:
            return call.plan(Mapping().offer(options.entries, "you"), asked.questions)
        questions = [*reading.draft.questions, *account_for_files(reading, reading.inputs)]
        if not reading.draft.questions and reading.source.lengths is None:
            try:
                with quiet(), start_job(Path(folder) / "store", "plan", False, "fetch") as job:
                    assert job
                    write_store(job, Threads(options.workers), reading, "")
            except Asked as asked:
                questions += asked.questions
        return call.plan(reading.layout.mapping, questions)
