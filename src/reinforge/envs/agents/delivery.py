"""A reply on its way from the episode to an agent that may stop waiting for it."""

import threading
from concurrent.futures import Future

from reinforge.envs.agents.openai_chat import BadRequest, Json


class Delivery:
    """The server's thread and the episode's both use it."""

    def __init__(self) -> None:
        self.completion: Future[Json | BadRequest] = Future()
        self.lost: Future[None] = Future()  # done once the reply is known not to have arrived
        self.may_send_headers = True  # early, for a stream; that rules out an error status
        self._is_sent, self._lock = False, threading.RLock()

    def start_sending(self) -> bool:
        """Whether the reply is still wanted."""
        with self._lock:
            self._is_sent = True
            return not self.lost.done()

    def lose(self, *, if_unsent: bool = False) -> None:
        with self._lock:
            if not (self.lost.done() or (if_unsent and self._is_sent)):
                self.lost.set_result(None)
