"""The roles that a column can have, and the names by which data sets usually give them."""

from collections.abc import Collection

from rl_prep.core import names
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import near_matches

USUAL = {
    "episode": "episode_id episode_index episode episode_idx episode_ids episode_number ep_id traj_id trajectory_id",
    "step": "step_id step_ids frame_index step step_index step_idx frame_idx frame_id timestep step_number t",
    "action": "action actions discrete_actions continuous_actions acts act acs",
    "reward": "reward rewards next.reward next.rewards rews rew",
    "time": "timestamp timestamps time tick ticks timestamp_ms timestamp_ns time_ms time_s",
    "terminal": "is_terminal terminal terminals terminated termination terminations next.terminated",
    "truncated": "truncated truncation truncations timeouts timeout next.truncated",
    "done": "done dones next.done is_last",
    "first": "is_first step_type",
    "episode_starts": "episode_starts episode_start",  # like `first`, but it says nothing of the row's action
    "discount": "discount",
    "environment": "env_id env_index env_idx worker_id rank",  # which of several parallel environments a row is from
}
KEYS = ("episode", "step", "environment")
OFFSETS = ("episode_starts", "episode_ends", "episode_lengths")  # these may have a value for each episode
FLAGS = ("terminal", "truncated", "done")
MARKS = (*KEYS, *FLAGS, "first", "episode_starts")  # the roles by which rows are cut into episodes
OBSERVED = ("frames", "depth", "state")
VECTORS = (*OBSERVED, "next", "action")  # the roles whose columns may have several values a row
SEVERAL = (*VECTORS, "episode", *OFFSETS)  # the roles that take several columns
ROLES = (*OBSERVED, "next", *USUAL, *OFFSETS[1:], "invalid")

Roles = dict[str, tuple[str, ...]]


def usual_roles(columns: Collection[str]) -> Roles:
    return {role: (name,) for role, usual in USUAL.items() if (name := names.first_of(usual.split(), columns))}


def likely_roles(columns: Collection[str], given: Roles) -> Roles:
    """For a look at some columns before there is a mapping: the given roles that they have, else the usual ones."""
    state = names.main_state(columns)
    found = {role: tuple(filter(None, (names.match(name, columns) for name in own))) for role, own in given.items()}
    roles = usual_roles(columns) | ({"state": (state,)} if state else {}) | found
    return {role: own for role, own in roles.items() if own}


def find_column(name: str, among: Collection[str], where: str) -> str:
    """`where` is the line or the flag that names it."""
    if found := names.match(name, among):
        return found
    raise OptionError(f"{where}: the source has no {name!r}. {near_matches(name, among)}")
