"""Stores and datasets as episode sets: opening, choosing, merging, splitting, measuring and testing them."""
