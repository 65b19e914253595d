"""How a batch passes whole through a DataLoader, which expects a list of samples."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # torch documents this as the way to extend it

from rl_prep.loading.batcher import Batch


class _FirstSample(dict[str, torch.Tensor]):
    """The default collation goes by the type of the first sample."""

    batch: Batch
    views: list[torch.Tensor]  # of all the samples, as they were handed out

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def as_samples(batch: Batch) -> list[Batch]:
    """Real dicts of views, so any `collate_fn` works. torch's default takes the batch behind them, uncopied."""
    rows = list(zip(*(part if isinstance(part, list) else part.unbind() for part in batch.values()), strict=True))
    samples = [dict(zip(batch, row, strict=False)) for row in rows]
    if samples:
        first = samples[0] = _FirstSample(samples[0])
        first.batch, first.views = batch, list(chain.from_iterable(rows))
    return samples


def _collate(samples: Sequence[Any], **_: Any) -> Any:
    first = samples[0]
    views = [view for sample in samples for view in sample.values()]
    untouched = list(first) == list(first.batch) and len(views) == len(first.views)
    if untouched and all(map(operator.is_, views, first.views)):
        return dict(first.batch)
    return default_collate([dict(sample) for sample in samples])


default_collate_fn_map[_FirstSample] = _collate
