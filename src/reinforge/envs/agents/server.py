"""The HTTP server that agents call. It listens on loopback, and each episode has its own key."""

import asyncio
import json
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from reinforge.envs.agents.delivery import Delivery
from reinforge.envs.agents.openai_chat import (
    MODEL,
    BadRequest,
    ChatRequest,
    Json,
    read_request,
    stream_chunks,
)
from reinforge.envs.background_loop import BackgroundLoop

_MAX_BODY = 2**26  # bytes
_KEEP_ALIVE = 0.25  # seconds between the comments that keep a stream's client waiting

Submit = Callable[[ChatRequest, Delivery], None]  # called on the server's thread; must not block
_SUBMIT = web.RequestKey[Submit]("submit")
_routes = web.RouteTableDef()


@_routes.get("/{version:(v1/)?}models")
async def _models(request: web.Request) -> web.Response:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "reinforge"}
    return web.json_response({"object": "list", "data": [model]})


@_routes.post("/{version:(v1/)?}chat/completions")
async def _chat_completions(request: web.Request) -> web.StreamResponse:
    chat = read_request(await _json_body(request))
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        completion = await _complete(request, chat, stream if chat.stream else None)
    except BadRequest as error:
        if not stream.prepared:
            raise
        events = [json.dumps(error.body)]
    else:
        if not chat.stream:
            return web.json_response(completion)
        events = [*map(json.dumps, stream_chunks(completion, chat)), "[DONE]"]
    await stream.prepare(request)
    await stream.write_eof("".join(f"data: {event}\n\n" for event in events).encode())
    return stream


async def _json_body(request: web.Request) -> Json:
    with suppress(ValueError, RecursionError, web.HTTPException, web.RequestPayloadError):
        if isinstance(body := json.loads(await request.read()), dict):
            return body
    raise BadRequest(f"The body must be a JSON object of at most {_MAX_BODY // 2**20} MB.")


async def _complete(
    request: web.Request, chat: ChatRequest, stream: web.StreamResponse | None
) -> Json:
    """Pass a request to its episode, and wait. A stream gets keep-alive comments meanwhile."""
    connection, delivery = request.protocol, Delivery()
    assert isinstance(connection, _Connection)
    connection.delivery = delivery
    request[_SUBMIT](chat, delivery)
    outcomes = asyncio.wrap_future(delivery.completion), asyncio.wrap_future(delivery.lost)
    while connection.is_open:
        done, _ = await asyncio.wait(outcomes, timeout=_KEEP_ALIVE, return_when="FIRST_COMPLETED")
        if done:
            break
        if stream is not None and delivery.may_send_headers:
            await stream.prepare(request)
            await stream.write(b": waiting\n\n")
    if not connection.is_open:
        delivery.lose()
    if not delivery.start_sending():
        raise BadRequest("The episode is over.")
    if isinstance(completion := delivery.completion.result(), BadRequest):
        raise completion
    return completion


class _Connection(web.RequestHandler):
    """Notices a reply that never arrived: a client that closes with one unread causes a reset."""

    delivery: Delivery | None = None  # the latest, until a further request shows that it arrived

    @property
    def is_open(self) -> bool:
        return self.transport is not None and not self.transport.is_closing()

    def connection_lost(self, exc: BaseException | None) -> None:
        if self.delivery is not None:
            sock = self.transport and self.transport.get_extra_info("socket")
            was_reset = exc or (sock and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
            self.delivery.lose(if_unsent=not was_reset)
        super().connection_lost(exc)


class AgentServer:
    """It has its own thread, so that it answers while the sampler holds the episodes' loop."""

    def __init__(self) -> None:
        self._episodes: dict[str, Submit] = {}  # by key
        self._loop = BackgroundLoop("agent-server")
        self._runner, self._listener = self._loop.submit(self._start()).result()
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}/v1"

    @contextmanager
    def serving(self, submit: Submit) -> Iterator[str]:
        """A key whose requests go to `submit` until the block ends."""
        key = f"sk-{secrets.token_hex(16)}"
        self._episodes[key] = submit
        try:
            yield key
        finally:
            del self._episodes[key]

    def close(self) -> None:
        self._loop.submit(self._stop()).result()
        self._loop.close()

    async def _start(self) -> tuple[web.AppRunner, asyncio.Server]:
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY)
        app.add_routes(_routes)
        runner, loop = web.AppRunner(app, shutdown_timeout=1), asyncio.get_running_loop()
        await runner.setup()

        def connect() -> _Connection:
            options: Any = {"access_log": None, "keepalive_timeout": 60, "auto_decompress": False}
            assert runner.server is not None
            return _Connection(runner.server, loop=loop, **options)

        return runner, await loop.create_server(connect, "127.0.0.1", 0, backlog=1024)

    async def _stop(self) -> None:
        self._listener.close()
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every route needs an episode's key, and gives its errors in OpenAI's format."""
        assert isinstance(request.protocol, _Connection)
        request.protocol.delivery = None
        try:
            key = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if (submit := self._episodes.get(key)) is None:
                raise BadRequest("This key belongs to no running episode.", "invalid_api_key", 401)
            if request.match_info.http_exception is not None:
                raise BadRequest("Only /v1/chat/completions is served.", "not_found", 404)
            request[_SUBMIT] = submit
            return await handler(request)
        except BadRequest as error:
            return web.json_response(error.body, status=error.status)
        except ConnectionError:  # the client has gone, which is no error of the server's
            return web.Response(status=400)
