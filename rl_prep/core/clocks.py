"""Telling from time stamps where rows do not follow each other. The unit of the times does not matter."""

import numpy as np

from rl_prep.core.arrays import Array

_PAUSE = 10  # usual intervals


def usual_interval(intervals: Array) -> float:
    """0 where the times mostly stand still or fall."""
    intervals = intervals[np.isfinite(intervals)]
    return max(float(np.quantile(intervals, 0.5, method="lower")), 0) if len(intervals) else 0


def is_regular(intervals: Array) -> bool:
    usual = usual_interval(intervals)
    return bool(usual and (np.abs(intervals / usual - 1) < 0.25).mean() >= 0.6)


def breaks(intervals: Array) -> Array:
    """Which intervals are a restart or a pause, or, where the clock keeps an exact beat, skip a row."""
    if not (usual := usual_interval(intervals)):
        return np.zeros(len(intervals), bool)
    beats = intervals / usual
    is_exact = (np.abs(beats - np.rint(beats)) < 0.1).mean() >= 0.95
    longest = np.inf if not is_regular(intervals) else 1.5 if is_exact else _PAUSE
    return ((beats < -0.5) | (beats > longest)) & np.isfinite(beats)


def beats(times: Array) -> Array:
    """For each time, how many usual intervals after the first it is. Each is rounded, so that drift does not add up."""
    intervals = np.nan_to_num(np.diff(times.astype(np.float64)))
    steps = np.rint(intervals / usual) if (usual := usual_interval(intervals)) else np.ones(len(intervals))
    return np.append(0, np.cumsum(np.maximum(steps, 1))).astype(np.int64)[: len(times)]
