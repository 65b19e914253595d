"""What a `shard` job was asked for, in a form that a worker in another process can open for itself."""

from dataclasses import asdict
from typing import Any

from rl_prep.core.errors import OptionError
from rl_prep.core.options import parse_sizes
from rl_prep.disk.manifest import BatchSpec, StoreManifest
from rl_prep.loading.batcher import TorchNormalizer, remembered_cropping
from rl_prep.remote.address import Place
from rl_prep.sets.dataset import Dataset, open_dataset
from rl_prep.sets.portable import Portable
from rl_prep.shards.options import ShardOptions


def _dataset(path: Place, options: ShardOptions, contents: str | None) -> Dataset:
    dataset = open_dataset(path, contents=contents)
    if isinstance(dataset.folder.manifest, StoreManifest):
        dataset = dataset.split_as(options, options.seed if options.val else 0)
    elif options.flag:
        raise OptionError(f"{path} already has its split. Give {options.flag} to its build command instead.")
    return dataset if options.context is None else dataset.with_recipe(dataset.recipe.with_context(options.context))


class Request(Portable[ShardOptions]):
    def _open(self, path: Place, options: ShardOptions, contents: str | None) -> None:
        resize = None if options.resize is None else parse_sizes(options.resize)
        self.dataset = _dataset(path, options, contents).resized(resize, options.fit)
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
