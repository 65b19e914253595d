"""These have moved to supply.py."""

from rl_prep.loading.supply import FromSamples

__all__ = ["FromSamples"]
