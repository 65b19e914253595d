"""The rule for all footage: a frame for each step, and at most one more for the last state."""

from rl_prep.core.errors import DataError
from rl_prep.core.messages import count


def fits(frames: int, steps: int) -> bool:
    return frames - steps in (0, 1)


def mismatch(footage: str, frames: int, noun: str, table: str, steps: str) -> DataError:
    """`noun` is what the footage's frames are called, and `steps` says what the table has, such as "3 rows"."""
    return DataError(
        f"{footage} has {count(frames, noun)}, but {table} has {steps} for it. Each step needs a {noun}, and there may "
        "be one more for the last state. Repair either, or leave the episode out with --episodes or --ignore."
    )
