"""The commands. Each imports its work only when it runs, so that --help answers at once."""

import io
import json
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import rl_prep
from rl_prep.cli.commands import InGroups, add_command
from rl_prep.cli.inspection import show_inspection
from rl_prep.cli.terminal import say
from rl_prep.cli.views import show_written
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count
from rl_prep.core.options import as_path
from rl_prep.core.tasks import T
from rl_prep.deriving.options import DeriveOptions
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import read_manifest
from rl_prep.editing.options import EditOptions
from rl_prep.exporting.options import ExportOptions
from rl_prep.recipes.base import Recipe
from rl_prep.recipes.registry import RECIPES
from rl_prep.remote.address import Place, as_place
from rl_prep.sets.choice import Choice
from rl_prep.sets.merge import MergeOptions
from rl_prep.sets.split import Holdout
from rl_prep.shards.options import ShardOptions
from rl_prep.sources.options import FetchOptions


def _parsed(parse: Callable[[str, str], T], text: str) -> T:
    try:
        return parse("A path", text)
    except OptionError as error:
        raise typer.BadParameter(error.args[0]) from None  # by itself, typer would repeat any secret in the text


def path(text: str) -> Path:
    """Reads every path argument."""
    return _parsed(as_path, text)


def place(text: str) -> Place:
    """Reads every argument that may also be an address."""
    return _parsed(as_place, text)


_OUT = typer.Option("--out", "--output", "-o", parser=path, help="The folder to write.")
Out = Annotated[Path, _OUT]
AnyFolder = Annotated[Any, typer.Argument(parser=place, help="A store, a dataset or shards, here or at an address.")]

app = typer.Typer(
    cls=InGroups,
    help="Turn recorded episodes into GPU training data: fetch, then build, then shard.",
    epilog="\b\nExample:\n  rl-prep fetch owner/name -o data/store\n  rl-prep shard data/store -o data/shards",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"rl-prep {rl_prep.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    # rl-prep reports its own retries, without the client's URLs.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def _done(out: Path | str) -> None:
    folder = Folder(out)
    show_written(as_place("out", out), folder.manifest, *folder.size)


def _fetch(
    source: Annotated[str, typer.Argument(help="A Hub id or URL, a bucket's address, a folder or a file.")],
    out: Annotated[Path | None, _OUT] = None,
    **options: Any,
) -> None:
    """Read episodes from the Hub, a bucket or a disk into a store."""
    if options.pop("plan", False):
        print(rl_prep.fetch(source, out, plan=True, **options), end="")
    elif out:
        _done(rl_prep.fetch(source, out, **options))
    else:
        raise typer.BadParameter("Name the folder to write, or add --plan.", param_hint="'--out' / '-o'")


def _builder(recipe: type[Recipe]) -> Callable[..., None]:
    def build(
        store: Annotated[
            Path, typer.Argument(parser=path, help="A store, or a dataset or compact shards, whose split it keeps.")
        ],
        out: Out,
        scaling: Annotated[
            Path | None,
            typer.Option(parser=path, metavar="FILE", help="Scale by the numbers in a checkpoint's scaling.json."),
        ] = None,
        seed: Annotated[int, typer.Option(help="Decides the split and the oversampling.")] = 0,
        overwrite: Annotated[
            bool, typer.Option("--overwrite", help="Replace what rl-prep wrote in the output folder.")
        ] = False,
        **options: Any,
    ) -> None:
        own = {spec.name: options.pop(spec.name) for spec in fields(recipe) if spec.name in options}
        (made := recipe(**own)).check_used(own)
        _done(rl_prep.build(store, out, made, scaling=scaling, seed=seed, overwrite=overwrite, **options))

    return build


def _shard(
    path: Annotated[Any, typer.Argument(parser=place, help="A dataset, or a store to cut into windows.")],
    out: Annotated[Any, typer.Option("--out", "--output", "-o", parser=place, help="The folder or address to write.")],
    **options: Any,
) -> None:
    """Write finished batches, or compact shards, as .pt files."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    _done(rl_prep.shard(path, out, **options))


def _push(
    folder: AnyFolder,
    url: Annotated[
        str, typer.Argument(help="Such as hf://datasets/owner/name, s3://bucket/folder, gs://... or az://...")
    ],
    public: Annotated[bool, typer.Option("--public", help="Make a new Hub repository public.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what rl-prep wrote at the address.")] = False,
) -> None:
    """Upload a folder, with all that it points to, to the Hub or a bucket."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    _done(rl_prep.push(folder, url, public=public, overwrite=overwrite))


def _export(
    path: Annotated[Any, typer.Argument(parser=place, help="A store, a dataset or compact shards.")],
    out: Out,
    **options: Any,
) -> None:
    """Write the episodes as a LeRobot data set, or as Parquet."""
    _done(rl_prep.export(path, out, **options))


def _derive(
    store: Annotated[Path, typer.Argument(parser=path, help="The store to add a stream to.")], out: Out, **options: Any
) -> None:
    """Label or encode every row once, into a store that points to this one."""
    _done(rl_prep.derive(store, out, **options))


def _edit(
    store: Annotated[Path, typer.Argument(parser=path, help="A store, a dataset or compact shards.")],
    out: Out,
    **options: Any,
) -> None:
    """Trim, cut or slow down episodes, or change their columns, without copying a frame."""
    _done(rl_prep.edit(store, out, **options))


def _merge(
    stores: Annotated[list[Path], typer.Argument(parser=path, help="Two or more stores, datasets or compact shards.")],
    out: Out,
    **options: Any,
) -> None:
    """Join the episodes of several stores, into a store that points to them."""
    _done(rl_prep.merge(stores, out, **options))


def _view(
    path: AnyFolder,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The port on this machine. Default: 8377, or a free one.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
) -> None:
    """Watch, sort and mark episodes in the browser."""
    from rl_prep.viewing.server import serve

    def announce(url: str, port: int) -> None:
        say(url, "Open ", "bold green")
        say(f"From another machine, first run `ssh -L {port}:127.0.0.1:{port} HOST` there. Ctrl-C stops the page.")

    serve(path, port, browser, announce)


def _inspect(
    path: AnyFolder,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    frames: Annotated[bool, typer.Option(help="Decode every frame to check it.")] = True,
    score: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Compare a derived column with a critic set's labels.")
    ] = None,
) -> None:
    """Show what a folder holds, and audit its episodes."""
    summary = rl_prep.inspect(path, frames=frames, score=score)
    if as_json:
        print(json.dumps(summary, indent=1, allow_nan=False))
    else:
        show_inspection(path, read_manifest(path), summary)


def _preview(
    path: AnyFolder,
    out: Annotated[
        Path,
        typer.Option(
            "--out",
            "--output",
            "-o",
            parser=path,
            help="A .png for a contact sheet, or an .mp4 or .gif for an episode.",
        ),
    ],
    split: Annotated[Literal["train", "val"], typer.Option(help="The split to show.")] = "train",
    samples: Annotated[int, typer.Option(help="Samples on the sheet; for a critic set, of each class.")] = 6,
    episode: Annotated[int | None, typer.Option(help="The episode that a video plays. Default: the first.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="EPISODE:STEP,...", help="Draw the samples at these places, in either split.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses the samples.")] = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that is not an earlier preview.")
    ] = False,
) -> None:
    """Draw what the model will get."""
    rl_prep.preview(path, out, split=split, samples=samples, episode=episode, at=at, seed=seed, overwrite=overwrite)
    say(f"wrote {out}", "Done: ", "bold green")


def _verify(path: AnyFolder) -> None:
    """Check every file's size and hash against the manifest."""
    say(f"{count(rl_prep.verify(path), 'file')} match the manifest.", "OK: ", "bold green")


_add = partial(add_command, app, "Get and change episodes")
_add("fetch", _fetch, "lerobot/pusht -o data/store --max-episodes 20", FetchOptions)
_add("edit", _edit, "data/store -o data/clean --trim-idle --fps 10 --delta none", EditOptions)
_add("derive", _derive, "data/store -o data/latents --name dino --model facebook/dinov2-small", DeriveOptions)
_add("merge", _merge, "data/monday data/tuesday -o data/all --rename frames=image", MergeOptions)
_add = partial(add_command, app, "Choose samples and labels")
for _name, _recipe in RECIPES.items():
    _example = f"data/store -o data/{_name} {_recipe.example}"
    _add(f"build-{_name}", _builder(_recipe), _example, _recipe, Choice, Holdout, help=_recipe.purpose)
_add = partial(add_command, app, "Write and share")
_add("shard", _shard, "data/windows -o data/shards --resize 64x64 --batch-size 32", ShardOptions)
_add("export", _export, "data/store -o data/for-lerobot --format lerobot", ExportOptions)
_add("push", _push, "data/shards hf://datasets/owner/name")
_add = partial(add_command, app, "Look and check")
_add("view", _view, "data/store")
_add("inspect", _inspect, "data/store")
_add("preview", _preview, "data/windows -o windows.png")
_add("verify", _verify, "data/shards")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a column's name may not fit the terminal's encoding
    app(prog_name="rl-prep")
