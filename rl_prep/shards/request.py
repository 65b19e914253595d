"""What a `shard` job was asked for, in a form that a worker in another process can open for itself."""

from dataclasses import asdict
from functools import lru_cache
from typing import Any
from uuid import UUID, uuid4

from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.options import parse_sizes
from rl_prep.disk.manifest import BatchSpec, StoreManifest
from rl_prep.loading.batcher import TorchNormalizer, remembered_cropping
from rl_prep.remote.address import Place
from rl_prep.sets.dataset import Dataset, open_dataset
from rl_prep.shards.options import ShardOptions


def _open(path: Place, options: ShardOptions, contents: str | None) -> Dataset:
    dataset = open_dataset(path, contents=contents)
    if isinstance(dataset.folder.manifest, StoreManifest):
        dataset = dataset.split_as(options, options.seed if options.val else 0)
    elif options.flag:
        raise OptionError(f"{path} already has its split. Give {options.flag} to its build command instead.")
    return dataset if options.context is None else dataset.with_recipe(dataset.recipe.with_context(options.context))


class Request:
    def __init__(self, path: Place, options: ShardOptions, contents: str | None = None) -> None:
        self.options, self._run = options, uuid4()
        resize = None if options.resize is None else parse_sizes(options.resize)
        self.dataset = _open(path, options, contents).resized(resize, options.fit)
        self.rows = self.dataset.set.episodes.rows()
        remembered = self.dataset.batches
        self.cropping = remembered_cropping(self.dataset).overridden(options.crop, options.shift, options.draw_per)
        self.batches = BatchSpec(
            batch_size=options.batch_size or remembered.batch_size,
            normalize=options.normalize or remembered.normalize,
            dtype=options.dtype or remembered.dtype,
            resize=None if isinstance(made := resize or remembered.resized_to, dict) else made,
            sizes=made if isinstance(made, dict) else {},
            fit=options.fit or remembered.fit,
            **asdict(self.cropping),
        )
        self.normalizer = TorchNormalizer.of(self.batches.normalize, self.batches.dtype)
        self.shared: dict[object, Any] = {}  # what the tasks in one process work out once

    def __reduce__(self) -> tuple[Any, ...]:
        folder = self.dataset.folder
        return _reopened, (folder.path, self.options, folder.manifest.checksum, self.dataset.store.contents, self._run)


@lru_cache(1)
def _reopened(path: Place, options: ShardOptions, checksum: str, contents: str, run: UUID) -> Request:
    """`run` keeps a worker that outlives a job from using the files that it opened then."""
    request = Request(path, options, contents)
    if request.dataset.folder.manifest.checksum != checksum:
        raise FolderError(f"{path} changed while it was being read. Run the command again.")
    return request
