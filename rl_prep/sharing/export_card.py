"""The card of an export, and the command that opens it."""

import re

from rl_prep.core.arrays import Json
from rl_prep.core.messages import count, printable, shape_text, shell_word
from rl_prep.disk.manifest import ExportManifest
from rl_prep.remote.address import Address, Place
from rl_prep.sharing.markdown import code, header, signed, sources, table

_READER_FLAG = "--dataset.discover_packages_path=rl_prep.lerobot"


def field_rows(manifest: ExportManifest) -> list[tuple[str, str, str, str]]:
    """Each column's name, type and shape, and the store's name for it where that differs."""
    return [
        (field.name, field.dtype, shape_text(field.shape), field.stream * (field.stream != field.name))
        for field in manifest.fields
    ]


def _data_files(manifest: ExportManifest, folder: str) -> dict[str, str]:
    def path(split: str) -> str:
        is_lerobot = manifest.layout == "lerobot"
        return f"{'val/' * (split == 'val')}data/*/*.parquet" if is_lerobot else f"data/{split}-*.parquet"

    return {split: f"{folder}/{path(split)}".lstrip("/") for split in manifest.splits}


def usage(manifest: ExportManifest, place: Place) -> str | None:
    """A line that trains on it, or loads it. None where the other program cannot read it there."""
    repo = place.repo if isinstance(place, Address) else None
    if isinstance(place, Address) and not (repo or manifest.parents):
        return None
    revision = place.revision if isinstance(place, Address) else None
    if manifest.layout == "parquet":
        # The card at the top of a repository may describe another of its folders.
        files = _data_files(manifest, place.key) if isinstance(place, Address) and place.key else None
        given = (f", {name}={value!r}" for name, value in (("revision", revision), ("data_files", files)) if value)
        return f"datasets.load_dataset({repo or str(place)!r}{''.join(given)})"
    settings = {"repo_id": repo or "local/" + re.sub(r"[^\w.-]+", "-", place.name or "export")}
    if manifest.parents or not isinstance(place, Address):
        settings["root"] = str(place)
    elif place.key:
        settings["subfolder"] = place.key
    words = [f"--dataset.{name}={shell_word(value)}" for name, value in settings.items()]
    words += [_READER_FLAG] * bool(manifest.parents)
    return " ".join(["lerobot-train --policy.type=act --policy.push_to_hub=false", *words])


def _entries(manifest: ExportManifest, folder: str) -> Json:
    """What the Hub and `datasets` read."""
    if manifest.parents:
        return {"tags": ["rl-prep"], "viewer": False}
    is_lerobot = manifest.layout == "lerobot"
    files = [{"split": split, "path": path} for split, path in _data_files(manifest, folder).items()]
    tags = {"task_categories": ["robotics"], "tags": ["LeRobot", "rl-prep"]} if is_lerobot else {"tags": ["rl-prep"]}
    return tags | {"configs": [{"config_name": "default", "data_files": files}]}


def _about(manifest: ExportManifest) -> str:
    sizes = (
        f"{count(own.rows, 'row')} of {count(own.episodes, 'episode')} in {name}"
        for name, own in manifest.splits.items()
    )
    kind = "A LeRobot v3.0 data set" if manifest.layout == "lerobot" else "A table of steps"
    about = f"{kind} with {' and '.join(sizes)}, exported with rl-prep."
    about += f" It has {manifest.fps:g} steps a second." if manifest.fps else ""
    about += " A row has an observation, the action that followed it, and under `next.` what that action brought."
    about += " Depth is in metres, and 0 is no reading." * any(
        field.channels and field.shape[2] == 1 for field in manifest.fields
    )
    if manifest.layout == "parquet":
        return f"{about} On an episode's last state, the action and what it brought are null."
    return about + " The validation episodes are a data set of their own, in `val/`." * ("val" in manifest.splits)


def export_card(manifest: ExportManifest, place: Place) -> bytes:
    """Beside the files, it names no path of this machine."""
    folder, title = (place.key, place.name) if isinstance(place, Address) else ("", manifest.source.name)
    lines = [*header(manifest.origins, _entries(manifest, folder)), f"# {code(title)}", "", _about(manifest), ""]
    lines += sources(manifest.origins)
    if isinstance(place, Address) and (command := usage(manifest, place)):
        lines += ["## Loading", "", f"    {printable(command)}", ""]
    rows = [(code(name), dtype, shape, own and code(own)) for name, dtype, shape, own in field_rows(manifest)]
    lines += ["## Columns", "", *table(("Column", "Type", "Shape", "Name in the store"), rows)]
    if manifest.changes:
        lines += ["", "## How it differs from the store", "", *(f"    {printable(line)}" for line in manifest.changes)]
    return signed(lines, folder)
