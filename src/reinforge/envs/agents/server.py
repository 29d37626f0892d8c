"""The HTTP side of the chat endpoint for agents: on loopback, with a key for each episode."""

import json
import secrets
import selectors
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MODEL = "policy"  # what /models lists; a request may name any
_MAX_BODY = 2**26
_BEAT = 0.25  # seconds between looks at a waiting client, and between a stream's comments

Json = dict[str, Any]


class BadRequest(Exception):
    def __init__(
        self,
        message: str,
        code: str = "invalid_request",
        status: int = 400,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code, self.status, self.param = code, status, param

    @property
    def body(self) -> Json:
        kind = "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


class Delivery:
    """One request's way back to its client, who may stop waiting. For any thread."""

    def __init__(self, connection: socket.socket) -> None:
        self.completion: Future[Json | BadRequest] = Future()
        self.lost: Future[None] = Future()  # done once it is known not to have arrived
        self.may_begin = True  # a stream's headers, which rule out an error status
        self._connection, self._is_sent, self._lock = connection, False, threading.RLock()

    def check(self, *, sending: bool = False) -> bool:
        """Whether the client is still there."""
        with self._lock:
            if not (self._is_sent or self.lost.done()) and _is_closed(self._connection):
                self.lose()
            self._is_sent |= sending
            return not self.lost.done()

    def lose(self, *, if_unsent: bool = False) -> None:
        with self._lock:
            if not (self.lost.done() or (if_unsent and self._is_sent)):
                self.lost.set_result(None)


Answer = Callable[[Json, Delivery], None]  # it is called on a thread, and must not wait


class AgentServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers: dict[str, Answer] = {}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @contextmanager
    def serving(self, answer: Answer) -> Iterator[str]:
        """A key that reaches `answer` until the block ends."""
        key = f"sk-{secrets.token_hex(16)}"
        self.answers[key] = answer
        try:
            yield key
        finally:
            del self.answers[key]

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: AgentServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60  # of a connection that is idle

    _delivery: Delivery | None = None  # the latest, until a further request shows that it arrived
    _is_streaming = False

    def handle(self) -> None:
        """A client that closes with a reply unread resets the connection."""
        was_reset = True
        try:
            with suppress(ConnectionError):
                super().handle()
                was_reset = bool(self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        finally:
            if self._delivery is not None:
                self._delivery.lose(if_unsent=not was_reset)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        self._delivery, self._is_streaming = None, False
        try:
            key = self.headers.get("Authorization", "").removeprefix("Bearer ")
            if (answer := self.server.answers.get(key)) is None:
                raise BadRequest("This key belongs to no running episode.", "invalid_api_key", 401)
            route = self.command, self.path.partition("?")[0].removeprefix("/v1")
            if route == ("GET", "/models"):
                model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "reinforge"}
                return self._send(200, json.dumps({"object": "list", "data": [model]}))
            if route != ("POST", "/chat/completions"):
                raise BadRequest("Only /v1/chat/completions is served.", "not_found", 404)
            request, self._delivery = self._request(), Delivery(self.connection)
            answer(request, self._delivery)
            completion = self._awaited(self._delivery, bool(request.get("stream")))
        except BadRequest as error:
            self.close_connection = True  # its body may be unread
            if self._is_streaming:
                return self._stream(f"data: {json.dumps(error.body)}\n\n", last=True)
            return self._send(error.status, json.dumps(error.body))
        if not request.get("stream"):
            return self._send(200, json.dumps(completion))
        events = [*map(json.dumps, _chunks(completion, request)), "[DONE]"]
        return self._stream("".join(f"data: {event}\n\n" for event in events), last=True)

    do_POST = do_GET

    def _awaited(self, delivery: Delivery, is_stream: bool) -> Json:
        while not wait([delivery.completion], _BEAT).done and delivery.check():
            if is_stream and delivery.may_begin:  # so that the client's timeout does not run out
                self._stream(": waiting\n\n")
        if not delivery.check(sending=True):
            raise BadRequest("The episode is over.")  # or nobody is there to read this
        if isinstance(completion := delivery.completion.result(), BadRequest):
            raise completion
        return completion

    def _stream(self, text: str, *, last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        body = text.encode()
        self.wfile.write(b"%x\r\n%b\r\n%b" % (len(body), body, b"0\r\n\r\n" if last else b""))

    def _request(self) -> Json:
        try:
            size = int(self.headers.get("Content-Length", ""))
            request = json.loads(self.rfile.read(size)) if 0 < size <= _MAX_BODY else None
        except (ValueError, RecursionError):
            request = None
        if not isinstance(request, dict):
            raise BadRequest("The body must be a JSON object of at most 64 MB, with its length.")
        return request

    def _send(self, status: int, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def _is_closed(connection: socket.socket) -> bool:
    try:
        with selectors.PollSelector() as selector:
            selector.register(connection, selectors.EVENT_READ)
            return bool(selector.select(0)) and not connection.recv(1, socket.MSG_PEEK)
    except ConnectionError:
        return True


def _chunks(completion: Json, request: Json) -> Iterator[Json]:
    """The whole turn is sampled first, since its calls can only be read then."""
    (choice,) = completion["choices"]
    head = {key: completion[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    whole = {"delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}
    for part in (whole, {"delta": {}, "finish_reason": choice["finish_reason"]}):
        yield head | {"choices": [{"index": 0, **part}]}
    if (request.get("stream_options") or {}).get("include_usage"):
        yield head | {"choices": [], "usage": completion["usage"]}
