"""Every program here is bounded, and touches only files and a server that the test has made."""

import os
import shutil
import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from reinforge.core.errors import UserError
from reinforge.sandbox import Ending, Limits, Sandbox, require

confined = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs the package bubblewrap")
either = pytest.mark.parametrize("isolation", [pytest.param("bubblewrap", marks=confined), "off"])


def run(source, isolation="bubblewrap", seconds=10.0, stdin="", **limits):
    with Sandbox(Limits(**limits), isolation) as sandbox:
        return sandbox.run(source, stdin=stdin, seconds=seconds)


def sleeper(mark, new_session=True):
    """A program that starts a child, which can be told by its command line."""
    child = f"[sys.executable, '-S', '-c', 'import time; time.sleep(30)', {mark!r}]"
    start = f"subprocess.Popen({child}, start_new_session={new_session})"
    return f"import subprocess, sys, time\n{start}\n"


def marked(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or [])]


def until(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@either
def test_a_program_reads_its_input_and_its_streams_stay_apart(isolation):
    source = "import os, sys; print(input()[::-1]); os.write(2, b'e'); os.write(3, b'r'); exit(7)"
    outcome = run(source, isolation, stdin="añb\n")
    assert (outcome.ending, outcome.exit_code) == (Ending.EXITED, 7)
    assert (outcome.stdout, outcome.stderr, outcome.report) == ("bña\n", "e", "r")


@either
def test_an_error_shows_the_programs_own_lines(isolation):
    outcome = run("x = 1\nx / 0", isolation)
    assert outcome.exit_code == 1
    assert 'File "program.py", line 2' in outcome.stderr and "x / 0" in outcome.stderr
    assert "<string>" not in outcome.stderr


@either
def test_compiled_code_runs_and_reads_bytes(isolation):
    compiled = compile("print(list(open(0, 'rb').read()))", "any.py", "exec")
    assert run(compiled, isolation, stdin=b"\xff\0").stdout == "[255, 0]\n"


@either
def test_large_input_and_output_do_not_block(isolation):
    text = "0123456789\n" * 100_000
    assert run("print(open(0).read(), end='')", isolation, stdin=text).stdout == text


@either
def test_programs_in_one_sandbox_share_a_folder_and_no_other_sandbox_sees_it(isolation):
    with Sandbox(isolation=isolation) as sandbox:
        sandbox.run("x = 1; open('note', 'w').write('kept')")
        assert sandbox.run("print(open('note').read(), 'x' in dir())").stdout == "kept False\n"
        assert run("import os; print(os.listdir())", isolation).stdout == "[]\n"


@either
def test_the_users_environment_stays_outside(isolation, monkeypatch):
    monkeypatch.setenv("A_TEST_VALUE", "1")
    assert run("import os; print('A_TEST_VALUE' in os.environ)", isolation).stdout == "False\n"


@confined
def test_the_users_files_can_be_neither_read_nor_changed(tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text("mine")
    assert "FileNotFoundError" in run(f"open({str(file)!r}).read()").stderr
    made = run(f"import os; os.makedirs({str(tmp_path)!r}); open({str(file)!r}, 'w').write('x')")
    assert made.exit_code == 0 and file.read_text() == "mine"
    assert run(f"import os; print(os.path.exists({__file__!r}))").stdout == "False\n"


@confined
def test_only_the_scratch_folders_are_writable():
    source = """
for line in open('/proc/self/mounts'):
    _, place, kind, options, *_ = line.split()
    if 'rw' in options.split(',') and kind != 'proc' and not place.startswith('/dev/'):
        print(place)
"""
    assert run(source).stdout == "/tmp\n"


@confined
def test_a_server_on_loopback_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; socket.create_connection({server.getsockname()!r}, 2)"
        assert "ConnectionRefusedError" in run(source).stderr
        assert run(source, "off").exit_code == 0


@confined
def test_installed_packages_can_be_imported():
    assert run("import numpy; print(numpy.arange(4).sum())").stdout == "6\n"


@either
@pytest.mark.parametrize("wait", ["time.sleep(20)", "while time.time() < end: pass"])
def test_a_program_is_stopped_at_its_time_limit_and_the_next_one_runs(isolation, wait):
    with Sandbox(isolation=isolation) as sandbox:
        outcome = sandbox.run(f"import time; end = time.time() + 20\n{wait}", seconds=0.2)
        assert outcome.ending is Ending.TIME
        assert sandbox.run("print(1)").stdout == "1\n"


@either
def test_output_is_limited(isolation):
    outcome = run("for _ in range(10_000): print('x' * 1000)", isolation, output_mb=0.5)
    assert outcome.ending is Ending.OUTPUT and len(outcome.stdout) == 2**19


@confined
def test_memory_is_limited_for_one_process_and_for_all_together():
    assert "MemoryError" in run("bytearray(200 << 20)", memory_mb=128).stderr
    source = "import os, time\nos.fork(); os.fork()\nheld = b'x' * (60 << 20)\ntime.sleep(8)"
    assert run(source, memory_mb=128).ending is Ending.MEMORY


@confined
@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_files_are_limited(folder):
    source = f"for i in range(8): open(f'{folder}/{{i}}', 'wb', 0).write(bytes(1 << 20))"
    assert "No space left" in run(source, files_mb=4).stderr


@confined
def test_processes_are_limited_in_each_sandbox_whoever_runs_it():
    source = """
import os, time
for started in range(20):
    try:
        if os.fork() == 0:
            time.sleep(10)
            os._exit(0)
    except BlockingIOError:
        break
print(started, os.getuid() != 0)
"""
    with Sandbox() as neighbour:
        neighbour.run("pass")
        assert run(source, processes=5).stdout == "4 True\n"


@either
@pytest.mark.parametrize("ending", ["", "time.sleep(20)"])
def test_no_process_outlives_its_program(isolation, ending):
    mark, before = uuid.uuid4().hex, set(psutil.Process().children(recursive=True))
    with Sandbox(isolation=isolation) as sandbox:
        outcome = sandbox.run(sleeper(mark, isolation != "off") + ending, seconds=0.5)
        assert outcome.stderr == ""
        assert until(lambda: not marked(mark)) if isolation == "off" else not marked(mark)
    assert set(psutil.Process().children(recursive=True)) <= before


@either
def test_nothing_is_left_when_the_caller_is_killed(isolation, tmp_path):
    mark = uuid.uuid4().hex
    source = sleeper(mark, isolation != "off") + "time.sleep(30)"
    script = f"from reinforge.sandbox import *; box = Sandbox(None, {isolation!r})\n"
    script += f"box.run({source!r}, seconds=30)"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as caller:
        assert until(lambda: marked(mark))
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert until(lambda: not any(map(alive, family)))


def test_without_bubblewrap_it_refuses_and_names_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"apt install bubblewrap.*--set tool\.sandbox=off"):
        require("bubblewrap", "tool.sandbox")
    require("off", "tool.sandbox")
