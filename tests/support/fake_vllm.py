"""A stand-in for vLLM's server, with its routes and no model. Run as a program, it is `vllm serve`.

It counts upwards from the prompt's last id. Each log-probability is minus the first number of the
weights that it was last sent, so a reply shows which weights drew it.
"""

import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

from safetensors.numpy import load_file


class Fake(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.bodies, self.keys = [], [], set()
        self.statuses, self.stuck = {}, set()  # by route
        self.label, self.value, self.tensors, self.adapters = "default", 0.0, {}, {}
        self.context, self.is_raw, self.version = 512, False, "0.32.0"
        self.paths, self.sleeping, self.adapter_request = [], set(), None
        self.support = 1  # how many ids top-k leaves, with ties
        self.allowed = None  # the tokens that a request gets before it hangs
        self.layers = "Model((embed_tokens): Embedding)"
        self.open = 0
        self.ended = threading.Event()

    @property
    def is_asleep(self):
        return bool(self.sleeping)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*_)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        fake, route = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        fake.calls.append(route)
        fake.paths.append(self.path)
        fake.keys.add(self.headers["Authorization"])
        if route in fake.stuck:
            fake.ended.wait()
        elif status := fake.statuses.get(route):
            self.answer({"error": {"message": "It went wrong."}}, status)
        elif body.get("stream"):
            self.stream(body)
        else:
            self.answer(self.control(route, body))

    do_GET = do_POST

    def control(self, route, body):
        fake, query = self.server, dict(parse_qsl(self.path.partition("?")[2]))
        match route:
            case "/version":
                return {"version": fake.version}
            case "/v1/models":
                return {"data": [{"max_model_len": fake.context}]}
            case "/collective_rpc" if body["method"] == "get_model_inspection":
                return {"results": [fake.layers]}
            case "/collective_rpc":
                assert "weights" not in fake.sleeping
                fake.value = self.read(body["kwargs"]["weights_path"])
            case "/v1/load_lora_adapter":
                fake.adapter_request = body
                fake.adapters[body["lora_name"]] = self.read(body["lora_path"])
            case "/v1/unload_lora_adapter":
                del fake.adapters[body["lora_name"]]
            case "/update_weight_version":
                fake.label = body["new_version"]
            case "/sleep":
                fake.sleeping = {"weights", "kv_cache"}
                fake.value = 0.0 if query["level"] == "2" else fake.value
            case "/wake_up":
                fake.sleeping -= {query["tags"]} if query else fake.sleeping
            case "/inference/v1/generate":
                assert not fake.is_asleep
                return {"choices": [self.piece(0, -3.0 * fake.is_raw, "length")]}
        return {"success": True}

    def read(self, folder):
        files = sorted(Path(folder).glob("*.safetensors"))
        self.server.tensors = {k: v for file in files for k, v in load_file(file).items()}
        return float(next(iter(self.server.tensors.values())).flat[0])

    def stream(self, body):
        fake, options = self.server, body["sampling_params"]
        assert not fake.is_asleep
        fake.bodies.append(body)
        value = fake.adapters[body["model"]] if body["model"] else fake.value
        allowed = fake.allowed
        self.send_response(200)
        self.end_headers()
        fake.open += 1
        try:
            for count in range(1, options["max_tokens"] + 1):
                if allowed is not None and count > allowed:
                    while not fake.ended.wait(0.005):
                        self.wfile.write(b": waiting\n\n")  # fails once the client has left
                    return
                token = body["token_ids"][-1] + count
                finish = "length" if count == options["max_tokens"] else None
                finish = "stop" if token in options["stop_token_ids"] else finish
                event = {"choices": [self.piece(token, -value, finish, options["logprobs"])]}
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                if finish:
                    break
            self.wfile.write(b"data: [DONE]\n\n")
        finally:
            fake.open -= 1

    def piece(self, token, logprob, finish, listed=0):
        kept = [logprob if index < self.server.support else -9999 for index in range(listed)]
        top = [{"token_id": token + index, "logprob": value} for index, value in enumerate(kept)]
        return {
            "token_ids": [token],
            "logprobs": {"content": [{"token_id": token, "logprob": logprob, "top_logprobs": top}]},
            "finish_reason": finish,
            "weight_versions": [{"version": self.server.label}] if finish else None,
        }

    def answer(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    if "--crash" in sys.argv:
        print("ValueError: the root cause\n" + "unwinding\n" * 30 + "See above.")
        sys.exit(3)
    subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 60"])  # a worker that outlives the server
    for step in range(15 * ("--slow" in sys.argv)):
        print(f"compiling {step}", flush=True)
        time.sleep(0.3)
    if "--hang" in sys.argv:
        print("loading for ever", flush=True)
        time.sleep(60)
    Fake(int(next(word for word in sys.argv if word.startswith("--port="))[7:])).serve_forever()
