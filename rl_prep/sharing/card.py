"""The card of a Hub data set: what it is, where it came from, and how to load it."""

import logging
import re
from contextlib import suppress
from dataclasses import replace

from rl_prep.core.errors import RlPrepError
from rl_prep.core.messages import count, printable, shell_word
from rl_prep.core.progress import quiet
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import KeySpec, ReadyMadeManifest, StoreManifest, digest
from rl_prep.disk.specs import Origin
from rl_prep.jobs.upload import Upload
from rl_prep.loading.batcher import Batcher, TorchNormalizer, key_specs, remembered_cropping
from rl_prep.remote.address import Address, Place
from rl_prep.remote.connect import read_small
from rl_prep.report.preview import draw_sheet
from rl_prep.report.shown import for_sheet
from rl_prep.sets.dataset import open_dataset

CARD, PICTURE = "README.md", "rl-prep-preview.png"
_SAMPLES = 3


def _code(text: object) -> str:
    """Text from the data, which Markdown must not read as its own."""
    text = printable(str(text))
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _source(origin: Origin) -> str:
    name = _code(origin.name)
    if origin.commit and re.fullmatch(r"[\w./-]+", origin.name):
        name = f"[{name}](https://huggingface.co/datasets/{origin.name}) at commit {_code(origin.commit[:12])}"
    terms = f"Its licence is {_code(origin.license)}." if origin.license else "Its licence is not known here."
    return f"- {name}, read as {_code(origin.format)}. {terms}"


def _facts(folder: Folder) -> tuple[list[Origin], str, dict[str, KeySpec]]:
    """The sources, a sentence on the size, and the keys of a batch."""
    manifest, origins, keys = folder.manifest, [folder.manifest.source], {}
    if isinstance(manifest, ReadyMadeManifest):
        episodes, keys = manifest.origin.episodes, manifest.keys
    else:
        dataset = open_dataset(folder.path)
        origins = [store.folder.manifest.source for store in dataset.store.lineage if not store.pointers]
        episodes, defaults = len(dataset.set.episodes), dataset.batches
        with suppress(RlPrepError):  # frames of several sizes need the loader's `resize`
            normalizer = TorchNormalizer.of(defaults.normalize, defaults.dtype)
            keys = key_specs(Batcher(dataset, "train", normalizer, remembered_cropping(dataset)))
    size = f"{manifest.title.capitalize()} of {count(episodes, 'episode')}, prepared with rl-prep."
    if not isinstance(manifest, StoreManifest):
        splits = (f"{count(counts.samples, 'sample')} in {name}" for name, counts in manifest.selection.splits.items())
        size += f" The recipe is {_code(manifest.selection.recipe)}, with {' and '.join(splits)}."
    return origins, size, keys


def _text(folder: Folder, address: Address, has_picture: bool) -> str:
    origins, size, keys = _facts(folder)
    # The Hub refuses a licence that is not on its list, so only one that it has accepted before goes into the header.
    licences = {origin.license if origin.commit else None for origin in origins}
    named = [name for name in licences if len(licences) == 1 and name and re.fullmatch(r"(?!other)[a-z0-9.-]+", name)]
    lines = ["---", *(f"license: {name}" for name in named), "tags:", "- rl-prep", "viewer: false", "---", ""]
    lines += [f"# {address.root.rpartition('/')[2]}", "", size, ""]
    lines += [f"![Some samples, as a model gets them]({PICTURE})", ""] * has_picture
    lines += [
        "## Source",
        "",
        *dict.fromkeys(map(_source, origins)),
        "",
        "## Loading",
        "",
        "```python",
        "import rl_prep",
    ]
    lines += ["", f"for batch in rl_prep.Loader({str(address)!r}):", "    ...", "```", ""]
    lines += [f"That reads from the Hub. To download it, run `rl-prep fetch {shell_word(str(address))} -o data`.", ""]
    if keys:
        lines += ["## A batch", "", "| Key | Type | Shape |", "|---|---|---|"]
        for name, key in keys.items():
            cells = _code(name).replace("|", "\\|"), key.dtype, f"[{', '.join(map(str, ['B', *key.shape]))}]"
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _signed(text: str, address: Address) -> str:
    return f"{text}\n<!-- rl-prep writes this card again unless it is edited: {digest([text, address.key])} -->\n"


def write_card(job: Upload, path: Place) -> None:
    """At the top of the repository, unless that has a card of somebody else's, or one for another folder."""
    address, top = job.address, replace(job.address, key="")
    if not address.repo:
        return
    found = (read_small(top / CARD) or b"").decode(errors="replace")
    if found and found != _signed(found.rpartition("\n<!--")[0], address):
        return
    files, folder = {}, Folder(path)
    with quiet(logging.ERROR):
        if PICTURE in found or read_small(top / PICTURE) is None:
            with suppress(RlPrepError):
                files[PICTURE] = draw_sheet(for_sheet(folder.path, "train", _SAMPLES, 0))
        files[CARD] = _signed(_text(folder, address, bool(files)), address).encode()
    if files[CARD].decode() != found:
        for name, data in files.items():
            replace(job.send, address=top).put(name, data)
