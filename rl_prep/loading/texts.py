"""These have moved to batcher.py."""

from rl_prep.loading.batcher import TEXT, is_texts

__all__ = ["TEXT", "is_texts"]
