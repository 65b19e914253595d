"""A job's input in a form that a worker in another process can open for itself."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, Generic
from uuid import UUID, uuid4

from rl_prep.core.errors import FolderError
from rl_prep.core.tasks import T
from rl_prep.remote.address import Place
from rl_prep.sets.dataset import Dataset


class Portable(ABC, Generic[T]):
    dataset: Dataset

    def __init__(self, path: Place, options: T, contents: str | None = None) -> None:
        self.options, self._run = options, uuid4()
        self._open(path, options, contents)

    @abstractmethod
    def _open(self, path: Place, options: T, contents: str | None) -> None:
        """Set `dataset`, with its store in the state that `contents` names, and whatever else the tasks need."""

    def __reduce__(self) -> tuple[Any, ...]:
        folder, contents = self.dataset.folder, self.dataset.store.contents
        return _reopened, (type(self), folder.path, self.options, folder.manifest.checksum, contents, self._run)


@lru_cache(1)
def _reopened(kind: Any, path: Place, options: Any, checksum: str, contents: str, run: UUID) -> Portable[Any]:
    """`run` keeps a worker that outlives a job from using the files that it opened then."""
    opened: Portable[Any] = kind(path, options, contents)
    if opened.dataset.folder.manifest.checksum != checksum:
        raise FolderError(f"{path} changed while it was being read. Run the command again.")
    return opened
