"""What a recipe found in one split. Manifests keep it, and each recipe fills in only its own fields."""

import msgspec


class ClassCounts(msgspec.Struct):
    before: int
    natural_share: float
    after: int
    distinct: int
    repeat: float


class SplitCounts(msgspec.Struct, omit_defaults=True):
    episodes: int
    rows: int
    samples: int
    too_short_episodes: int | None = None
    events: int | None = None
    classes: dict[str, ClassCounts] | None = None
    dropped_last_steps: int | None = None
    dropped_first_steps: int | None = None
    goal_kinds: tuple[str, ...] | None = None
    mix: dict[str, float] | None = None
    goal_key: list[str] | None = None
    goal_obs: list[str] | None = None
    timed_out_episodes: int | None = None
    successes: int | None = None
