"""The look at a source by which the formats recognise it."""

from collections import Counter
from functools import cached_property

from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.disk.images import SUFFIXES
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.kinds import is_metadata, kind_of_content, kind_of_name
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.splits import select_split
from rl_prep.sources.readers.array_files import ArraySample, sample_file
from rl_prep.sources.readers.episode_groups import episode_groups
from rl_prep.sources.readers.table_samples import TableSample, sample_tables

_MUCH_LARGER = 4  # than all else, for tars to be the data


def _kinds(files: Files) -> dict[str, str]:
    """The kind of each data file. On this machine, a file with an unusual name is known by its content."""
    kinds = {}
    for name, size in files.sizes.items():
        kind = kind_of_name(name)
        if files.single or (not kind and not files.remote and not name.lower().endswith(SUFFIXES) and files.has(name)):
            path = files.path(name) if files.single else files.root.folder / name
            with reading(name):
                kind = (
                    kind_of_content(path)
                    or kind
                    or ("text" if files.single and name.lower().endswith(".txt") else None)
                )
        if kind and (files.single or not is_metadata(name)):
            if size:
                kinds[name] = kind
            elif files.single:
                raise DataError(f"{files.label} is empty. Save or download it again.")
            else:
                leave_out("file", [name], "it is empty", warning=True)
    return kinds


def nested_sets(files: Files, folders: list[str], what: str) -> OptionError:
    return OptionError(
        f"{files.label} holds {count(len(folders), what)}. Choose one with --subdir: {listing(folders, 60)}."
    )


class Survey:
    """Each fact is worked out when a format first asks for it, so nothing is read or reported in vain."""

    def __init__(self, files: Files, options: FetchOptions) -> None:
        self.files, self.options = files, options

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return _kinds(self.files)

    @cached_property
    def kind(self) -> str | None:
        """The kind of file that holds the episodes. None where no kind that is read does."""
        kinds = self._kinds
        if not kinds or any(".tfrecord" in name for name in self.files.sizes):
            return None
        sizes: Counter[str] = Counter()
        for name, kind in kinds.items():
            sizes[kind] += self.files.sizes[name]
        # Text beside other data is nearly always a log or a summary, and a tar is a backup.
        if sizes["tar"] > _MUCH_LARGER * (sizes.total() - sizes["tar"]):
            sizes = Counter(tar=1)
        kind = max(+sizes, key=lambda kind: (kind != "tar", kind != "text", sizes[kind]))
        if others := [name for name in kinds if kinds[name] != kind]:
            is_text = all(kinds[name] == "text" for name in others)
            leave_out("file", others, f"the {kind} files are read instead, and --ignore can change that", not is_text)
        return kind

    @cached_property
    def data_files(self) -> list[str]:
        """The files of that kind in the chosen split."""
        return select_split(self.files, [name for name, kind in self._kinds.items() if kind == self.kind], self.options)

    @cached_property
    def groups(self) -> list[str]:
        """The episode groups of the first file, if it is HDF5."""
        return episode_groups(self.files, self.data_files[0]) if self.kind == "hdf5" else []

    @cached_property
    def arrays(self) -> ArraySample:
        """For the kinds in ARRAY_KINDS."""
        return sample_file(self.files, self.data_files[0], self.options)

    @cached_property
    def tables(self) -> TableSample:
        """For the kinds in TABLE_KINDS."""
        return sample_tables(self.files, self.data_files, self.options)
