"""A counting game on OpenEnv's own server, on a loopback port, which it prints."""

import socket

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Add(Action):
    amount: int
    note: str = ""


class Seen(Observation):
    total: int
    hint: str = ""


class Counting(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, target=3):
        self.total, self.target = seed, target
        return Seen(total=self.total, hint=f"Reach {target}.")

    def step(self, action, timeout_s=None):
        if not action.amount:
            raise RuntimeError("broken")
        self.total += action.amount
        is_won = self.total == self.target
        return Seen(total=self.total, reward=float(is_won), done=is_won, metadata={"secret": 1})


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
app = create_fastapi_app(Counting, Add, Seen, max_concurrent_envs=2)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
