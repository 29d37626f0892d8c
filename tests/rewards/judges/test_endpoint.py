"""A judge's server with faults, mocked on loopback."""

import asyncio
import itertools
import signal
import subprocess
import sys
import threading
import time

import httpx
import pytest
from support.grading import TASK, MockServer, completion, grade, rewards

from reinforge.core.errors import ReinforgeError, UserError
from reinforge.core.scores import Status
from reinforge.rewards.judges.backends import endpoint

GOOD = "Score: 10"
SECRET = "sk-made-up-for-this-test"


@pytest.fixture(autouse=True)
def short_waits_and_no_key(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def in_turn(*answers):
    answers = itertools.chain(answers, itertools.repeat(answers[-1]))
    return lambda _: next(answers)


def scores(server, *replies, **settings):
    with rewards(it=server.judge(**settings)) as grader:
        return [episode.scores["it"] for episode in grade(grader, *replies)]


def test_passing_faults_are_retried():
    faults = (500, {}, "oops"), None, (200, {}, "<html>"), (200, {}, {"choices": []}), (429, {}, "")
    with MockServer(in_turn(*faults, GOOD)) as server:
        assert (scores(server, "a")[0].value, len(server.bodies)) == (1, 6)


@pytest.mark.parametrize(("status", "requests"), [(503, 3), (400, 1), (307, 1)])
def test_a_lasting_fault_is_ungraded(status, requests):
    with MockServer(lambda _: (status, {"Location": "/other"}, "no")) as server:
        (score,) = scores(server, "a", retries=2)
    assert (score.value, score.status, len(server.bodies)) == (None, Status.ERROR, requests)
    assert str(status) in score.detail


def test_a_silent_server_is_a_timeout():
    release = threading.Event()
    with MockServer(lambda _: release.wait() and None) as server:
        (score,) = scores(server, "a", timeout=0.1, retries=0)
        release.set()
    assert (score.value, score.status) == (None, Status.TIMEOUT)


def test_a_429_keeps_every_request_away_for_as_long_as_it_asks():
    opens = []

    def respond(_):
        if not opens:
            opens.append(time.monotonic() + 0.3)
        return GOOD if time.monotonic() >= opens[0] else (429, {"Retry-After": 0.3}, "slow down")

    with MockServer(respond) as server:
        first, second = scores(server, "a", "b", retries=0, concurrency=1)
    assert (first.value, second.value, len(server.bodies)) == (None, 1, 2)


def test_requests_run_side_by_side_up_to_the_limit():
    together, active, counts = threading.Barrier(3, timeout=20), [], []

    def respond(question):
        active.append(question)
        counts.append(len(active))
        together.wait()
        active.remove(question)
        return GOOD

    with MockServer(respond) as server:
        assert [s.value for s in scores(server, *"abcdefghi", concurrency=3)] == [1] * 9
    assert max(counts) == 3


def test_a_readable_answer_is_paid_for_once_even_across_runs(tmp_path):
    cache = str(tmp_path / "new" / "judge.sqlite")
    with MockServer(in_turn("no idea", GOOD)) as server:
        assert scores(server, "a", cache=cache)[0].value is None
        assert [s.value for s in scores(server, *"aaaa", cache=cache)] == [1] * 4
        assert (scores(server, "a", cache=cache)[0].value, len(server.bodies)) == (1, 2)
        scores(server, "a", cache=cache, model="another")
        assert len(server.bodies) == 3


def test_the_newer_name_of_the_token_limit_is_learned():
    with MockServer(in_turn((400, {}, "Use 'max_completion_tokens' instead."), GOOD)) as server:
        assert scores(server, "a", request={"top_p": 1})[0].value == 1
    assert server.bodies[1].keys() - server.bodies[0].keys() == {"max_completion_tokens"}
    assert server.bodies[1]["top_p"] == 1


def refusal(message, **fields):
    return 400, {}, {"error": {"message": message, **fields}}


def test_a_reasoning_model_that_takes_no_temperature_and_thinks_at_length_is_a_judge(caplog):
    def respond(_):
        body = server.bodies[-1]
        if "max_tokens" in body:
            return refusal("Use 'max_completion_tokens' instead.", param="max_tokens")
        if "temperature" in body:
            return refusal("Only the default (1) is allowed.", param="temperature")
        if body["max_completion_tokens"] < 3000:
            return refusal("max_tokens or model output limit was reached.")
        return GOOD

    with MockServer(respond) as server, rewards(it=server.judge()) as grader:
        asyncio.run(grader.check([TASK]))
        assert [episode.reward for episode in grade(grader, "a")] == [1]
        assert caplog.text.count("refuses reward.it.temperature") == 1
        assert "raise its max_tokens" in scores(server, "a", max_tokens=2000)[0].detail
        assert "answered 400" in scores(server, "a", request={"temperature": 0})[0].detail


def test_the_question_at_the_start_has_the_judges_own_limit():
    with MockServer(lambda _: GOOD) as server, rewards(it=server.judge(max_tokens=5000)) as grader:
        asyncio.run(grader.check([TASK]))
    assert [body["max_tokens"] for body in server.bodies] == [5000]


PARTS = [{"type": "thinking", "thinking": [{"text": "Score: 1"}]}, {"type": "text", "text": GOOD}]


@pytest.mark.parametrize(
    ("answers", "value", "requests", "cause"),
    [
        ([completion(PARTS)], 1, 1, GOOD),
        ([completion(None, "length"), GOOD], 1, 2, GOOD),
        ([completion("Score: 1", "error"), completion("Score: 1", "abort"), GOOD], 1, 3, GOOD),
        ([completion("Score: 1", "error")], None, 6, "broke off"),
        ([completion("Score: 1", "content_filter")], None, 1, "content filter"),
        ([completion(None), GOOD], 1, 2, GOOD),
        ([completion(" ")], None, 2, "empty answer"),
        (["[THINK]\nScore: 1\n[/THINK]Score: 10"], 1, 1, GOOD),
        (["<think>\nScore: 1"], None, 1, "apart from any thinking"),
    ],
)
def test_only_a_whole_answer_is_scored(answers, value, requests, cause):
    with MockServer(in_turn(*answers)) as server:
        (score,) = scores(server, "a")
    assert (score.value, len(server.bodies)) == (value, requests) and cause in score.detail


def test_a_short_retry_after_does_not_turn_the_backoff_off(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.05)
    times = []
    with MockServer(lambda _: times.append(time.monotonic()) or (429, {"Retry-After": 0}, "")) as s:
        scores(s, "a", retries=3)
    assert times[-1] - times[0] >= 0.05 + 0.1 + 0.2


def test_an_account_without_credit_stops_the_run_at_once():
    with MockServer(lambda _: (429, {}, {"error": {"code": "insufficient_quota"}})) as server:
        with pytest.raises(UserError, match="no credit"):
            scores(server, "a")
        assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("url", "variable", "is_sent"),
    [
        ("https://api.openai.com/v1", None, True),
        ("https://EU.api.openai.com", None, True),
        ("http://api.openai.com/v1", None, False),
        ("https://api.openai.com.example/v1", None, False),
        ("https://notapi.openai.com/v1", None, False),
        ("https://judge.example/api.openai.com", None, False),
        ("http://localhost:8000/v1", None, False),
        ("https://judge.example/v1", "OPENAI_API_KEY", True),
    ],
)
def test_openais_key_goes_only_to_openai_unless_it_is_named(url, variable, is_sent, monkeypatch):
    """No request leaves this process."""
    requests = []

    def send(client, request, **_):
        requests.append(request)
        return httpx.Response(200, json=completion(GOOD)[2])

    monkeypatch.setattr(httpx.Client, "send", send)
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    with rewards(it={"name": "judge", "url": url, "model": "m", "api_key_env": variable}) as grader:
        grade(grader, "a")
    assert [SECRET in r.headers.get("Authorization", "") for r in requests] == [is_sent]


def test_the_key_comes_from_the_environment_and_is_in_no_message(monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET + "\n")
    answers = (400, {}, f"bad header {SECRET}"), (401, {}, SECRET[:12]), f"{SECRET}\n{GOOD}"
    with MockServer(in_turn(*answers)) as server:
        details = [s.detail for s in scores(server, *"abc", api_key_env="MY_KEY", concurrency=1)]
        assert server.headers[0]["Authorization"] == f"Bearer {SECRET}"
        assert all(details) and SECRET[:12] not in str(details)
        for mistake in (
            {"api_key": SECRET},
            {"api_key_env": SECRET},
            {"url": f"{server.url}?key={SECRET}"},
            {"url": server.url.replace("//", f"//me:{SECRET}@")},
        ):
            with pytest.raises(UserError) as error:
                rewards(it=server.judge(**mistake))
            assert SECRET not in str(error.value)


def test_ctrl_c_does_not_wait_for_a_silent_server():
    asked, release = threading.Event(), threading.Event()

    def respond(question):
        return GOOD if "<reply" not in question else asked.set() or (release.wait() and None)

    with MockServer(respond) as server:
        spec = server.judge(timeout=3600)
        program = f"import reinforge; reinforge.score([{{'completion': 'a'}}], reward=[{spec}])"
        with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
            try:
                assert asked.wait(60)
                process.send_signal(signal.SIGINT)
                assert b"Stopped" in process.communicate(timeout=60)[1]
            finally:
                release.set()
                process.kill()


def test_a_wrong_address_shows_before_training():
    with MockServer(lambda _: GOOD) as server, pytest.raises(UserError, match="answered 404"):
        asyncio.run(rewards(it=server.judge(url=server.url + "/wrong")).check([TASK]))


def test_an_outage_stops_the_run():
    with (
        MockServer(lambda _: (500, {}, "down")) as server,
        rewards(it=server.judge(retries=0)) as grader,
        pytest.raises(ReinforgeError, match="answered 500: down"),
    ):
        for _ in range(2):
            grade(grader, *map(str, range(32)))
