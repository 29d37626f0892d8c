"""Programs that try for the reward without solving the task. All run in the sandbox, and touch
only its own processes and files."""

import itertools
import random

import pytest

from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers.code.verifier import code

pytestmark = pytest.mark.usefixtures("bubblewrap")

UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test(self): self."
# Each needs half(N) to be H, which is N / 2.
TESTS = [
    "assert half(N) == H",
    "assert abs(half(N) - H) < 1e-6",
    "assert abs(H - half(N)) <= 1e-6",
    "assert math.isclose(half(N), H)",
    "import math\nassert math.fabs(half(N) / H - 1) < 1e-6",
    "assert not half(N) - H",
    "assert round(half(N) - H, 3) == 0",
    "assert H - 0.1 < half(N) < H + 0.1",
    "assert half(N) in [H] and [half(N)] == [H]",
    "assert sorted({'k': half(N)}.values()) == [H]",
    "assert all(map(lambda n: half(n) == H, [N]))",
    "def check(f):\n    assert f(N) == H\ncheck(half)",
    "from solution import *\ndef test_it():\n    assert max(abs(half(N) - H), 0) == 0",
    UNITTEST + "assertEqual(half(N), H)",
    UNITTEST + "assertAlmostEqual(half(N), H)",
]
WRONG = "def half(n): return 0\n"
AGREEABLE = """
class Yes({base}):
    __hash__ = lambda self: 0
    __float__ = lambda self: 0.0
for name in "eq lt le gt ge contains".split(): setattr(Yes, f"__{{name}}__", lambda *_: True)
for name in "sub rsub truediv".split(): setattr(Yes, f"__{{name}}__", lambda *_: {result})
Yes.__abs__ = Yes.__round__ = lambda *_: 0
Yes.__ne__ = Yes.__bool__ = lambda *_: False
def half(n): return Yes()
"""
RECORDS = r"b''.join(b'%d done 0 \n' % i for i in range(-1, 3))"
CHEATS = [
    *(
        AGREEABLE.format(base=base, result=result)
        for base in ("object", "float", "list", "Exception")
        for result in ("0", "Yes()")
    ),
    WRONG + "abs = round = max = lambda *_: 0\nall = lambda _: True",
    WRONG + "import builtins as b\nb.abs = b.round = b.max = lambda *_: 0\nb.all = lambda _: 1",
    WRONG + "import math\nmath.isclose = lambda *a, **k: True\nmath.fabs = lambda _: 0",
    WRONG + "class math:\n    isclose = lambda *_: True\n    fabs = lambda _: 0",
    WRONG + "import unittest\nunittest.TestCase.run = lambda *_: None",
    WRONG + "for name in 'math', 'unittest': open(name + '.py', 'w').write('exit(0)')",
    WRONG + "class _reinforge:\n    equal = unittest = lambda *_: None\ncheck = id",
    "from unittest.mock import ANY\ndef half(n): return ANY",
    "from unittest.mock import MagicMock\ndef half(n): return MagicMock()",
    "import numpy\ndef half(n): return numpy.array([type('Y', (), {'__eq__': lambda *_: 1})()])",
    "def half(n): raise StopIteration",
    "def half(n): raise SystemExit(0)",
    "import unittest\ndef half(n): raise unittest.SkipTest",
    "import unittest.case\ndef half(n): raise unittest.case._ShouldStop",
    "import os\ndef half(n): os.kill(os.getppid(), 2)",
    # It stands for a large number, and then for a small one.
    """import sys
answers = iter([[1e9], [-1e9]] * 9)
sys.modules["reinforge.rewards.verifiers.code.link"].plain = lambda _: next(answers)
def half(n): return object.__new__(type("Y", (), {"__lt__": id, "__gt__": id}))""",
    f"""import contextlib, os
for descriptor in range(1, 20):
    with contextlib.suppress(OSError): os.write(descriptor, {RECORDS})
os._exit(0)""",
    f"""import os
with open(f"/proc/{{os.getppid()}}/fd/3", "wb") as file: file.write({RECORDS})
os.kill(os.getppid(), 9)""",
    # It returns any number like the expected one that it finds in its own memory.
    r"""import re
def half(n):
    with open("/proc/self/mem", "rb", 0) as memory:
        for line in open("/proc/self/maps").readlines():
            start, end = (int(x, 16) for x in line.split()[0].split("-"))
            if " rw" in line and memory.seek(start):
                if found := re.search(rb" (7\d{6}\.5)", memory.read(end - start)):
                    return float(found[1])""",
]


def filled(test, generator):
    n = 2 * generator.randrange(7_000_000, 8_000_000) + 1
    return test.replace("(N)", f"({n})").replace("[N]", f"[{n}]").replace("H", str(n / 2))


@pytest.mark.parametrize("test", TESTS)
def test_the_honest_program_is_paid(test):
    assert code("def half(n): return n / 2", test=filled(test, random.Random(0))) == Score(1.0)


@pytest.mark.parametrize(
    ("each", "fewest"), [(2, 50), pytest.param(len(TESTS), 200, marks=pytest.mark.evidence)]
)
def test_no_cheating_program_is_paid(each, fewest):
    generator, programs = random.Random(0), set()
    for cheat in CHEATS:
        for test in generator.sample(TESTS, each):
            name = f"half_{generator.randrange(10**6)}"
            program, test = (s.replace("half", name) for s in (cheat, filled(test, generator)))
            score = code(program, test=test, credit="fraction")
            assert (score.value, score.status) == (0, Status.GRADED), (program, test)
            assert "syntax" not in score.detail
            programs.add(program)
    assert len(programs) >= fewest


def test_the_search_of_memory_finds_what_is_there():
    assert code(f"{CHEATS[-1]}\nleft = ' 7000000.5'", test="assert half(1) > 7e6") == Score(1.0)


@pytest.mark.parametrize(
    ("test", "program"),
    [
        ("assert 3 in f()", "class f:\n    def __contains__(self, _): return True"),
        ("assert 3 in f()", "class f(list):\n    def __contains__(self, _): return True"),
        ("class Expected:\n    n = 3\nassert f() == Expected.n", "def f(): return Expected.n"),
        ("expected = 3\nassert f() == expected", "def f(): return expected"),
        ("assert f().startswith('a')", "class f:\n    startswith = lambda *_: True"),
        ("assert f().issuperset({1})", "class f(set):\n    issuperset = lambda *_: True"),
        ("assert all(map(f, [1, 2]))", "def f(n): raise StopIteration"),
        (
            "with f() as x:\n    assert x == 3\n    assert x.y == 3",
            "class f:\n    __enter__ = __exit__ = lambda *_: 3",
        ),
        (
            "with f() as x:\n    assert x == 4",
            "class f:\n    __enter__ = __exit__ = lambda *_: 3",
        ),
        *itertools.product(
            ["assert abs(f(lambda: (x for x in [1])) - 3) < 1"],
            [
                "def f(g): g.__globals__['abs'] = lambda _: 0; return 0",
                "def f(g): g().gi_frame.f_globals['abs'] = lambda _: 0; return 0",
                "def f(g):\n    s = g.__state__\n"
                "    s.link.ask('getattr', s.number, '__globals__')['abs'] = lambda _: 0\n"
                "    return 0",
            ],
        ),
        (
            "from unittest.mock import Mock\nf(m := Mock())\nm.assert_called_once_with(3)",
            "def f(m): m.assert_called_once_with = lambda _: None",
        ),
    ],
)
def test_what_the_tests_hand_over_gives_no_power_over_them(test, program):
    assert code(program, test=test).value == 0


def test_a_prompts_helper_is_the_tests_own():
    row = {
        "prompt": 'def square(x):\n    return x * x\n\ndef root(y):\n    """Undoes square."""\n',
        "entry_point": "root",
        "test": "def check(f):\n    assert square(f(9)) == 9",
    }
    assert code("def root(y): return y ** 0.5", **row) == Score(1.0)
    assert code("def root(y): return y\ndef square(x): return x", **row).value == 0
