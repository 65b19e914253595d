"""These have moved to batcher.py."""

from rl_prep.loading.batcher import TorchNormalizer

__all__ = ["TorchNormalizer"]
