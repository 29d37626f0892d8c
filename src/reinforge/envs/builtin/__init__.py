"""The built-in environments: the names that `--env` takes."""

from reinforge.envs.builtin.gymnasium_env import Gymnasium as gymnasium
from reinforge.envs.builtin.maze_env import FrozenLake as frozen_lake
from reinforge.envs.builtin.maze_env import Maze as maze
from reinforge.envs.builtin.openenv_client import OpenEnv as openenv
from reinforge.envs.builtin.simulated_user import User as user
from reinforge.envs.builtin.sokoban_env import Sokoban as sokoban
from reinforge.envs.builtin.textarena_env import TextArena as textarena
from reinforge.envs.builtin.wordle_env import Wordle as wordle

__all__ = [
    "frozen_lake",
    "gymnasium",
    "maze",
    "openenv",
    "sokoban",
    "textarena",
    "user",
    "wordle",
]
