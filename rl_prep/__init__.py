"""Turn recorded episodes into GPU training data.

The names in `__all__` are the public API. Each is imported on first use, so that `import rl_prep` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_prep.core.errors import RlPrepError
    from rl_prep.deriving.derive import derive
    from rl_prep.editing.edit import edit
    from rl_prep.exporting.export import export
    from rl_prep.ingest.fetch import fetch
    from rl_prep.loading.augment import drop_context, noise_negatives
    from rl_prep.loading.augment_cameras import color_jitter, drop_camera
    from rl_prep.loading.dataset import EpisodeDataset
    from rl_prep.loading.loader import Loader
    from rl_prep.loading.samplers import InfiniteSampler, WeightedSampler
    from rl_prep.recipes.chunks import Chunks
    from rl_prep.recipes.critic import Critic
    from rl_prep.recipes.goals import Goals
    from rl_prep.recipes.pairs import Pairs
    from rl_prep.recipes.transitions import Transitions
    from rl_prep.recipes.windows import Windows
    from rl_prep.recording.record import Record
    from rl_prep.recording.writer import Writer
    from rl_prep.report.preview import preview
    from rl_prep.report.summary import inspect
    from rl_prep.report.verify import verify
    from rl_prep.sets.build import build
    from rl_prep.sets.merge import merge
    from rl_prep.sets.scaling import Scaling
    from rl_prep.shards.shard import shard
    from rl_prep.sharing.push import push
    from rl_prep.sources.goal_pools import render_goal_pool

__version__ = "0.3.0"

__all__ = [
    "Chunks",
    "Critic",
    "EpisodeDataset",
    "Goals",
    "InfiniteSampler",
    "Loader",
    "Pairs",
    "Record",
    "RlPrepError",
    "Scaling",
    "Transitions",
    "WeightedSampler",
    "Windows",
    "Writer",
    "build",
    "color_jitter",
    "derive",
    "drop_camera",
    "drop_context",
    "edit",
    "export",
    "fetch",
    "inspect",
    "merge",
    "noise_negatives",
    "preview",
    "push",
    "render_goal_pool",
    "shard",
    "verify",
]

_MODULES = {
    "Chunks": "recipes.chunks",
    "Critic": "recipes.critic",
    "EpisodeDataset": "loading.dataset",
    "Goals": "recipes.goals",
    "InfiniteSampler": "loading.samplers",
    "Loader": "loading.loader",
    "Pairs": "recipes.pairs",
    "Record": "recording.record",
    "RlPrepError": "core.errors",
    "Scaling": "sets.scaling",
    "Transitions": "recipes.transitions",
    "WeightedSampler": "loading.samplers",
    "Windows": "recipes.windows",
    "Writer": "recording.writer",
    "build": "sets.build",
    "color_jitter": "loading.augment_cameras",
    "derive": "deriving.derive",
    "drop_camera": "loading.augment_cameras",
    "drop_context": "loading.augment",
    "edit": "editing.edit",
    "export": "exporting.export",
    "fetch": "ingest.fetch",
    "inspect": "report.summary",
    "merge": "sets.merge",
    "noise_negatives": "loading.augment",
    "preview": "report.preview",
    "push": "sharing.push",
    "render_goal_pool": "sources.goal_pools",
    "shard": "shards.shard",
    "verify": "report.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'rl_prep' has no attribute {name!r}")
        return getattr(import_module(f"rl_prep.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
