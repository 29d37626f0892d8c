"""Judges and a classifier with real weights. The server is `transformers serve`, on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

import reinforge

pytestmark = pytest.mark.real

JUDGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS = [
    {"prompt": "What is the capital of France?", "completion": reply, "answer": "Paris"}
    for reply in ("The capital of France is Paris.", "Bananas are blue.")
]


def scores(rows, **spec):
    return [row.score for row in reinforge.score(rows, reward=[spec]).rows]


@pytest.fixture(scope="module")
def url():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", JUDGE]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "transformers serve did not start"
                try:
                    httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                    break
                except httpx.HTTPError:
                    time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


@pytest.mark.evidence
def test_a_served_judge_tells_a_right_reply_from_a_wrong_one(url):
    limits = {"max_tokens": 80, "timeout": 600, "concurrency": 1}
    right, wrong = scores(ROWS, name="judge", url=url, model=JUDGE, reference="answer", **limits)
    assert right > 0.5 > wrong


@pytest.mark.evidence
def test_a_server_without_log_probabilities_is_refused_for_principles(url):
    with pytest.raises(reinforge.UserError, match="needs log-probabilities"):
        scores(ROWS, name="judge_principles", url=url, model=JUDGE, principles="It is correct.")


def test_a_local_judges_log_odds_are_those_that_llama_cpp_serves():
    """From llama-server on these weights in float16. So small a model prefers the wrong reply."""
    spec = {"name": "judge_principles", "model": JUDGE, "principles": "It is correct."}
    assert scores(ROWS, **spec, device="cpu") == pytest.approx([1.1337, 1.2844], abs=0.01)


def test_a_sentiment_classifier_is_a_reward():
    rows = [{"completion": "A wonderful film."}, {"completion": "A dreadful film."}]
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    good, bad = scores(rows, name="reward_model", model=model, label="POSITIVE")
    assert good > 0.99 and bad < 0.01
