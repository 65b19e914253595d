"""Every recipe, by the name that manifests and the `build-*` commands use."""

from rl_prep.recipes.base import Recipe
from rl_prep.recipes.chunks import Chunks
from rl_prep.recipes.critic import Critic
from rl_prep.recipes.goals import Goals
from rl_prep.recipes.pairs import Pairs
from rl_prep.recipes.transitions import Transitions
from rl_prep.recipes.windows import Windows

RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe for recipe in (Windows, Critic, Transitions, Goals, Chunks, Pairs)
}
