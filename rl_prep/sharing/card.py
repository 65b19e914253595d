"""The card of a Hub data set: what it is, where it came from, and how to load it."""

import logging
from contextlib import suppress
from dataclasses import replace

from rl_prep.core.errors import RlPrepError
from rl_prep.core.messages import count, shell_word
from rl_prep.core.progress import quiet
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import ExportManifest, KeySpec, ReadyMadeManifest, StoreManifest
from rl_prep.disk.specs import Origin
from rl_prep.jobs.upload import Upload
from rl_prep.loading.batcher import Batcher, TorchNormalizer, key_specs, remembered_cropping
from rl_prep.remote.address import Address, Place
from rl_prep.remote.connect import read_small
from rl_prep.report.preview import draw_sheet
from rl_prep.report.shown import open_samples
from rl_prep.sets.dataset import open_dataset
from rl_prep.sharing.export_card import export_card
from rl_prep.sharing.markdown import CARD, code, header, is_unedited, signed, sources, table

PICTURE = "rl-prep-preview.png"
_SAMPLES = 3


def _facts(folder: Folder) -> tuple[list[Origin], str, dict[str, KeySpec]]:
    """The sources, a sentence on the size, and the keys of a batch."""
    manifest, origins, keys = folder.manifest, [folder.manifest.source], {}
    if isinstance(manifest, ReadyMadeManifest):
        episodes, keys = manifest.origin.episodes, manifest.keys
    else:
        dataset = open_dataset(folder.path)
        origins = dataset.store.first_sources
        episodes, defaults = len(dataset.set.episodes), dataset.batches
        with suppress(RlPrepError):  # frames of several sizes need the loader's `resize`
            normalizer = TorchNormalizer.of(defaults.normalize, defaults.dtype)
            keys = key_specs(Batcher(dataset, "train", normalizer, remembered_cropping(dataset)))
    size = f"{manifest.title.capitalize()} of {count(episodes, 'episode')}, prepared with rl-prep."
    if not isinstance(manifest, StoreManifest | ExportManifest):
        splits = (f"{count(counts.samples, 'sample')} in {name}" for name, counts in manifest.selection.splits.items())
        size += f" The recipe is {code(manifest.selection.recipe)}, with {' and '.join(splits)}."
    return origins, size, keys


def _lines(folder: Folder, address: Address, has_picture: bool) -> list[str]:
    origins, size, keys = _facts(folder)
    lines = [
        *header(origins, {"tags": ["rl-prep"], "viewer": False}),
        f"# {address.root.rpartition('/')[2]}",
        "",
        size,
        "",
    ]
    lines += [f"![Some samples, as a model gets them]({PICTURE})", ""] * has_picture
    lines += [*sources(origins), "## Loading", "", "```python", "import rl_prep"]
    lines += ["", f"for batch in rl_prep.Loader({str(address)!r}):", "    ...", "```", ""]
    lines += [f"That reads from the Hub. To download it, run `rl-prep fetch {shell_word(str(address))} -o data`.", ""]
    rows = [(code(name), key.dtype, f"[{', '.join(map(str, ['B', *key.shape]))}]") for name, key in keys.items()]
    return lines + ["## A batch", "", *table(("Key", "Type", "Shape"), rows)] * bool(keys)


def _files(folder: Folder, address: Address, may_draw: bool) -> dict[str, bytes]:
    if isinstance(folder.manifest, ExportManifest):
        own = read_small(folder.path / CARD) or b""
        return {CARD: export_card(folder.manifest, address) if is_unedited(own, "") else own}
    files = {}
    with quiet(logging.ERROR):
        if may_draw:
            with suppress(RlPrepError):
                files[PICTURE] = draw_sheet(open_samples(folder.path).some("train", _SAMPLES, 0))
        return files | {CARD: signed(_lines(folder, address, bool(files)), address.key)}


def write_card(job: Upload, path: Place) -> None:
    """At the top of the repository, unless that has a card of somebody else's, or one for another folder."""
    address, top = job.address, replace(job.address, key="")
    if not (address.repo and is_unedited(found := read_small(top / CARD) or b"", address.key)):
        return
    there = {CARD: found, PICTURE: read_small(top / PICTURE)}
    for name, data in _files(Folder(path), address, PICTURE.encode() in found or there[PICTURE] is None).items():
        if data != there[name]:
            replace(job.send, address=top).put(name, data)
