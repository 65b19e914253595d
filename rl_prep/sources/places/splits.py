"""Which files belong to the chosen configuration and split. `datasets` decides, wherever there is a choice."""

import re

from rl_prep.core.arrays import Json
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import CARD, Files, card_header

_MAY_NAME_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)|\d-of-\d")


def _card_with_configs(files: Files) -> str | None:
    """The card's header, if it speaks of configurations. Any other README is prose, whose encoding does not matter."""
    if CARD not in files.sizes:
        return None
    path = files.path(CARD)
    with reading(CARD):
        if b"configs" not in path.read_bytes().replace(b"\0", b""):  # UTF-16 has zeros between the letters
            return None
    header = card_header(files.text(CARD))
    return f"---\n{header}\n---\n" if header and "configs" in header else None


def _folder_configs(names: list[str]) -> dict[str, Json]:
    """The Hub's own Parquet conversions have no card, and keep their files as CONFIG/SPLIT/0000.parquet."""
    found = [re.fullmatch(r"([^/]+)/[^/]+/\d{4}\.parquet", name) for name in names]
    return {match[1]: {"data_dir": match[1]} for match in found if match} if all(found) else {}


def _chosen_config(files: Files, configs: dict[str, Json], chosen: str | None) -> Json:
    if chosen in configs:
        return configs[chosen]
    if not configs and chosen in (None, "default"):
        return {}
    problem = f"has no configuration {chosen!r}" if chosen else "has several configurations"
    remedy = (
        f"Give --config one of: {listing(configs, 40)}" if configs else "Leave out --config; --subdir picks a folder"
    )
    raise OptionError(f"{files.label} {problem}. {remedy}.")


def _splits(files: Files, names: list[str], asked: str | None) -> tuple[dict[str, list[str]], bool]:
    """The splits of the configuration, and whether the source has configurations."""
    card, configs = _card_with_configs(files), _folder_configs(names)
    if not (card or configs or any(map(_MAY_NAME_SPLIT.search, names))):
        _chosen_config(files, {}, asked)
        return {"train": names}, False
    from yaml import YAMLError

    from rl_prep.sources.places import split_rules

    try:
        configs = (split_rules.card_configs(card) if card else {}) or configs
        config = _chosen_config(files, configs, asked or split_rules.default_config(configs))
        return split_rules.splits_of(config, names), bool(configs)
    except OptionError:
        raise
    except (YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise DataError(
            f"The `configs` in the {CARD} of {files.label} are not in a form that `datasets` understands. Correct "
            "them, or pick the data's folder with --subdir."
        ) from error


def _chosen_split(files: Files, splits: dict[str, list[str]], asked: str) -> str:
    split = asked
    if split not in splits:
        from rl_prep.sources.places.split_rules import usual_name

        split = usual_name(asked)
    if not splits.get(split):
        having = sorted(name for name, found in splits.items() if found)
        raise OptionError(f"{files.label} has no files in the split {asked!r}. Give --split one of: {listing(having)}.")
    return split


def select_split(files: Files, names: list[str], options: FetchOptions) -> list[str]:
    """Those of the data files `names` that the options ask for."""
    if files.single:
        only_split(files, options)
        return names
    splits, has_configs = _splits(files, names, options.config)
    if "dataset_dict.json" in files.sizes:
        folders = files.json("dataset_dict.json")["splits"]
        splits = {split: [name for name in names if name.startswith(f"{split}/")] for split in folders}
    split = _chosen_split(files, splits, options.split or "train")
    chosen, placed = set(splits[split]), {name for found in splits.values() for name in found}
    others = [name for name in names if name not in chosen]
    leave_out("file", (name for name in others if name in placed), f"in another split than {split!r}", warning=False)
    leave_out(
        "file",
        (name for name in others if name not in placed),
        "not in this configuration" if has_configs else "in no split, by the rules of `datasets`",
        warning=not has_configs and split == "train",
    )
    return splits[split]


def only_split(files: Files, options: FetchOptions) -> None:
    """For sources that have no splits or configurations, refuse to ignore a request for one."""
    for name, value, default in (("split", options.split, "train"), ("config", options.config, "default")):
        if value not in (None, default):
            raise OptionError(f"{files.label} has no {name} {value!r}. Leave out --{name}.")
