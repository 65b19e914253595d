"""How summaries look on the terminal."""

from rl_prep.cli.terminal import out, say, say_table, say_wrapped
from rl_prep.core.messages import count, listing, shell_path, size_text
from rl_prep.disk.manifest import (
    CompactManifest,
    ExportManifest,
    KeySpec,
    Manifest,
    ReadyMadeManifest,
    SamplesSpec,
    StoreManifest,
)
from rl_prep.recipes.cards import Table
from rl_prep.recipes.registry import RECIPES
from rl_prep.remote.address import Address, Place


def show_splits(spec: SamplesSpec) -> None:
    recipe, tell = RECIPES[spec.recipe].of(spec.options), say_wrapped if out.is_terminal else say
    for split, counts in spec.splits.items():
        say(f"{count(counts.samples, 'sample')} from {count(counts.episodes, 'episode')}", f"{split}: ", "bold")
        for item in recipe.summary(counts):
            say_table(item.headings, item.rows) if isinstance(item, Table) else tell(item, "  ")
    for name, scaled in spec.scaled.items():
        sampled = f", with quantiles from a sample of {scaled.sampled_rows:,}" if scaled.sampled_rows else ""
        centred = f"; only centred: dimension {listing(scaled.only_centred)}" if scaled.only_centred else ""
        basis = "by the numbers of --scaling" if scaled.given else f"over {count(scaled.rows, 'training row')}{sampled}"
        basis += f", for each of {count(len(scaled.sources), 'source')}" * bool(scaled.sources)
        tell(f"{name}, {scaled.method}, {basis}{centred}", "scaled: ", "bold")


def show_keys(keys: dict[str, KeySpec]) -> None:
    rows = [(name, key.dtype, f"[{', '.join(map(str, ['B', *key.shape]))}]") for name, key in keys.items()]
    say_table(("key", "dtype", "shape"), rows, 3)


def _show_export(path: Place, manifest: ExportManifest, size: str) -> None:
    from rl_prep.sharing.export_card import field_rows, usage

    say_table(("column", "dtype", "shape", "from"), field_rows(manifest), 4)
    for split, counts in manifest.splits.items():
        say(f"{count(counts.rows, 'row')} from {count(counts.episodes, 'episode')}", f"{split}: ", "bold")
    say(f"{path} holds {manifest.title}: {size}.", "Done: ", "bold green")
    if command := usage(manifest, path):
        say(command, "Next: ", "bold")


def show_written(path: Place, manifest: Manifest, files: int, size: int) -> None:
    """The closing summary of a writing command, with the next one to run."""
    if isinstance(manifest, ExportManifest):
        _show_export(path, manifest, f"{size_text(size)} in {count(files, 'file')}")
        return
    kind, folder, counts = manifest.kind, shell_path(path), ""
    if isinstance(manifest, StoreManifest | CompactManifest):
        counts = f"{count(manifest.store.episodes, 'episode')}, {count(manifest.store.rows, 'row')}, "
    if not isinstance(manifest, StoreManifest):
        show_splits(manifest.selection)
    if isinstance(manifest, ReadyMadeManifest):
        show_keys(manifest.keys)
    say(f"{path} holds {manifest.title}: {counts}{size_text(size)} in {count(files, 'file')}.", "Done: ", "bold green")
    sibling = shell_path(f"{path}-{'windows' if kind == 'store' else 'shards'}")
    first = str(path / "train" / "shard-00000.pt")
    following = {
        "store": f"rl-prep build-windows {folder} -o {sibling} (or audit it: rl-prep inspect {folder})",
        "dataset": f"rl-prep shard {folder} -o {sibling} --compact",
        "compact": f"for batch in rl_prep.Loader({str(path)!r}): ...",
        "shards": f"for batch in torch.load({first!r}, weights_only=True, mmap=True): ...",
    }
    say(following["compact" if isinstance(path, Address) else kind], "Next: ", "bold")
