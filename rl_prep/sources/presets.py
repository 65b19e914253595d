"""Writers that are known by the names of their columns, in whatever kind of file, and the entries that each states."""

from collections.abc import Collection
from dataclasses import dataclass, field

from rl_prep.core import names
from rl_prep.sources.mapping import Entries, roles_as_entries


@dataclass(frozen=True)
class Preset:
    """A signature is the names that must all be there. `a|b` takes either, and `!a` must be absent."""

    title: str
    signature: str
    entries: Entries = field(default_factory=dict)
    roles: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    when: str = ""  # the trait that the source must have as well, as `drafting` finds them

    def fits(self, columns: Collection[str], traits: Collection[str]) -> bool:
        def has(term: str) -> bool:
            return names.first_of(term.lstrip("!").split("|"), columns) is not None

        return self.when in ("", *traits) and all(has(term) != term.startswith("!") for term in self.signature.split())

    def stated(self, columns: Collection[str]) -> Entries:
        own = roles_as_entries(self.roles)
        found = {key: tuple(filter(None, (names.first_of([name], columns) for name in own[key]))) for key in own}
        return self.entries | {key: present for key, present in found.items() if present}


_FROM = {"alignment": "from"}
_DREAMER = {"alignment": "into", "first_row": "reset"}
_EXPORT = "episode_index frame_index next.done next.truncated"
# An export has that column only where episodes go on after a termination.
WITH_INNER_TERMINALS = Preset(
    "rl-prep export", f"{_EXPORT} next.terminated", _FROM | {"bounds": "marked", "end_flags": "runs"}
)

# Of those that fit, the one with the longest signature is taken.
PRESETS = (
    Preset("Crafter", "image action discount semantic|player_pos|ainventory_health", _DREAMER, when="reset row"),
    Preset("Dreamer", "is_first|discount !terminals|timeouts", _DREAMER, when="reset row"),
    Preset("D4RL", "actions rewards terminals|timeouts", _FROM),
    Preset("D4RL", "observations actions timeouts", _FROM),
    Preset(
        "OGBench",
        "observations actions terminals !rewards !timeouts !next_observations",
        _FROM | {"done": "truncated", "last_row": "state"},
    ),
    Preset(
        "OGBench", "observations actions terminals next_observations !rewards !timeouts", _FROM | {"done": "truncated"}
    ),
    Preset(
        "d3rlpy 1",
        "observations actions terminals episode_terminals !episode_ends !next_observations !timeouts",
        _FROM,
        {"done": "episode_terminals"},
    ),
    Preset("d3rlpy 2", "observations actions", _FROM, when="numbered arrays"),
    Preset(
        "RLlib",
        "eps_id obs actions",
        _FROM | {"bounds": "continued"},
        {"episode": "eps_id", "next": "new_obs", "environment": "agent_index"},
    ),
    Preset(
        "ALOHA",
        "action observations/qpos",
        _FROM,
        {"state": "observations/qpos", "action": ("action", "base_action")},
    ),
    Preset("Tianshou", "obs act rew obs_next", _FROM, {"next": "obs_next"}),
    Preset("Spinning Up", "obs obs2 act rew", _FROM | {"done": "terminal"}, {"next": "obs2"}),
    Preset("TD3", "state action next_state not_done", _FROM, {"discount": "not_done"}),
    Preset("jaxrl", "observations actions masks dones_float", _FROM, {"discount": "masks", "done": "dones_float"}),
    Preset("imitation", "obs acts indices", _FROM | {"done": "terminal"}),
    Preset("flat arrays with bounds", "", _FROM, when="usual offsets"),
    Preset(
        "JAT or Decision Transformer",
        "actions|discrete_actions|continuous_actions rewards",
        _FROM,
        when="rows of episodes",
    ),
    Preset(
        "GameNGen",
        "episode_id step_id|step_ids frame|frames|frame_image action|actions health",
        {"alignment": "into", "bounds": "marked"},
    ),
    Preset("GameNGen", "episode_id step_ids frames actions", {"alignment": "into", "bounds": "marked"}),
    Preset("LeRobot or TorchRL", "next.reward|next.done|next.terminated", _FROM),
    Preset("rl-prep export", _EXPORT, _FROM | {"bounds": "marked"}),
    WITH_INNER_TERMINALS,
    Preset("VPT", "keyboard.keys mouse.buttons|mouse.dx", _FROM),
)


def has_crafter_columns(columns: Collection[str]) -> bool:
    """In Crafter's first row, everything but the image is a filler."""
    prefixes = ("achievement_", "ainventory_", "inventory_")
    return "discount" in columns and any(name.startswith(prefixes) for name in columns)


def find_preset(columns: Collection[str], traits: Collection[str]) -> Preset | None:
    fitting = [preset for preset in PRESETS if preset.fits(columns, traits)]
    return max(fitting, key=lambda preset: len(preset.signature.split()), default=None)
