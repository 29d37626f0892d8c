"""The built-in tools: the names that `--tool` takes."""

from reinforge.envs.tools.arithmetic import calculator
from reinforge.envs.tools.database import Sql as sql
from reinforge.envs.tools.interpreter import Python as python
from reinforge.envs.tools.mcp_client import Mcp as mcp
from reinforge.envs.tools.retrieval import Search as search
from reinforge.envs.tools.search_simulator import SimulatedSearch as simulated_search
from reinforge.envs.tools.text_editor import Editor as editor

__all__ = ["calculator", "editor", "mcp", "python", "search", "simulated_search", "sql"]
