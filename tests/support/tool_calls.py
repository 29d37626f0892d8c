"""Calling a toolbox as an episode would, and a web server for it to talk to."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from reinforge.core.records import Task
from reinforge.envs.tool_calling.toolbox import Setup, ToolError

TASK = Task("t", "Who wrote it?", "Ada", origin="tasks.jsonl, line 3")


def task_with(answer=None, **columns):
    return Task("t", "Help me.", answer, columns, "tasks.jsonl, line 3")


def results(box, *calls, task=TASK, seed=0, step=0):
    """Of one episode. A call is a name and arguments, or the query of the only tool."""

    async def episode():
        found = []
        async with box.open(Setup(task, seed, step)) as call:
            for one in calls:
                name, arguments = (box.name, {"query": one}) if isinstance(one, str) else one
                try:
                    found.append(await call(name, arguments))
                except ToolError as error:
                    found.append(f"ERROR {error}")
        return found

    return asyncio.run(episode())


@contextlib.contextmanager
def serving(respond):
    """On loopback. `respond(body)` gives a status and what to send as JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = respond(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/retrieve"
        finally:
            server.shutdown()
