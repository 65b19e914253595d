"""The look at a source's files by which the formats recognise it."""

from collections import Counter
from functools import cached_property

from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.disk.images import SUFFIXES
from rl_prep.sources.account import NO_DATA, leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.kinds import is_metadata, kind_of_content, kind_of_name
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.splits import select_split

_MUCH_LARGER = 4  # than all else, for tars to be the data


def nested_sets(files: Files, folders: list[str], what: str) -> OptionError:
    return OptionError(
        f"{files.label} holds {count(len(folders), what)}. Choose one with --subdir: {listing(folders, 60)}."
    )


class Contents:
    """Each fact is worked out when a format first asks for it, so nothing is read or reported in vain."""

    def __init__(self, files: Files, options: FetchOptions) -> None:
        self.files, self.options = files, options

    @property
    def spares_downloads(self) -> bool:
        return self.files.remote and (self.options.selects or self.options.plan)

    def _kind_of(self, name: str) -> str | None:
        """On this machine, a file with an unusual name is known by its content."""
        files, kind = self.files, kind_of_name(name)
        if files.single or (not kind and not files.remote and not name.lower().endswith(SUFFIXES) and files.has(name)):
            with reading(name):
                kind = kind_of_content(files.path(name) if files.single else files.root.folder / name) or kind
        is_named = files.single or (self.options.names and not NO_DATA.search(name))
        return kind or ("text" if is_named and name.lower().endswith(".txt") else None)

    @cached_property
    def kinds(self) -> dict[str, str]:
        files, kinds = self.files, {}
        for name, size in files.sizes.items():
            if (kind := self._kind_of(name)) and (files.single or not is_metadata(name)):
                if size:
                    kinds[name] = kind
                elif files.single:
                    raise DataError(f"{files.label} is empty. Save or download it again.")
                else:
                    leave_out("file", [name], "it is empty", warning=True)
        return kinds

    @cached_property
    def kind(self) -> str | None:
        """The kind of file that holds the episodes. None where no kind that is read does."""
        if not self.kinds or any(".tfrecord" in name for name in self.files.sizes):
            return None
        sizes: Counter[str] = Counter()
        for name, kind in self.kinds.items():
            sizes[kind] += self.files.sizes[name]
        # Text beside other data is nearly always a log or a summary, and a tar is a backup.
        if sizes["tar"] > _MUCH_LARGER * (sizes.total() - sizes["tar"]):
            return "tar"
        return max(sizes, key=lambda kind: (kind != "tar", kind != "text", sizes[kind]))

    @cached_property
    def data_files(self) -> list[str]:
        """The files of that kind in the chosen split."""
        return select_split(self.files, [name for name, kind in self.kinds.items() if kind == self.kind], self.options)
