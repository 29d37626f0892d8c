"""Tests and program have a process each. The expected verdicts are those of one Python process."""

import pytest

from reinforge.core.scores import Score
from reinforge.rewards.verifiers.code.verifier import code

pytestmark = pytest.mark.usefixtures("bubblewrap")

# A right program, its tests, and a change that makes the program wrong.
CASES = {
    "class": (
        """
class Shape:
    count = 0
class Stack(Shape):
    def __init__(self, items): self.items = items; Shape.count += 1
    def push(self, item): self.items.append(item); return self
    def __len__(self): return len(self.items)
    def __getitem__(self, i): return self.items[i]
    def __str__(self): return f"Stack of {len(self)}"
""",
        """
import copy
given = [1]
s = Stack(given)
assert s.push(2) is s and given == [1, 2] and s.items is given
s.items.append(3)
assert len(s) == 3 and s[1:] == [2, 3] and 3 in s and str(s) == "Stack of 3"
assert isinstance(s, Shape) and type(s) is Stack and Shape.count == 1 and not callable(s)
assert not hasattr(s, "pop") and vars(s) == {"items": [1, 2, 3]}
assert len(copy.deepcopy(s).push(0)) == 4
s.items = []
assert not s
""",
        ("self.items = items", "self.items = items[:]"),
    ),
    "subclass": (
        """
import abc
class Shape(abc.ABC):
    def __init__(self, name): self.name = name
    @abc.abstractmethod
    def area(self): ...
    def describe(self): return f"{self.name} of {self.area()}"
""",
        """
class Square(Shape):
    sides = 4
    def __init__(self, side):
        super().__init__("square")
        self._side = side
    @property
    def side(self): return self._side
    def area(self): return self.side ** 2
assert Square(3).describe() == "square of 9" and Square.sides == 4
assert issubclass(Square, Shape) and isinstance(Square(1), Shape)
class Base:
    def f(self): return 1
class Mine(Base):
    def f(self): return super().f() + 1
assert Mine().f() == 2
""",
        ("self.area()", "0"),
    ),
    "generator": (
        """
def squares():
    n = 0
    while True: n = (yield n * n) or n + 1
def pairs(items): return zip(items, items)
""",
        """
import itertools, types
g = squares()
assert isinstance(g, types.GeneratorType) and iter(g) is g
assert list(itertools.islice(g, 3)) == [0, 1, 4] and g.send(7) == 49
assert list(pairs(x for x in range(4))) == [(0, 1), (2, 3)]
""",
        ("n * n", "n + n"),
    ),
    "exception": (
        """
import json
class Overdrawn(ValueError):
    def __init__(self, by): super().__init__(f"short by {by}"); self.by = by
def take(n): raise Overdrawn(n)
def read(text): return json.loads(text)
def attempt(f):
    try: f()
    except KeyError as error: return error
""",
        """
import json
try: take(3)
except Overdrawn as e: assert isinstance(e, ValueError) and (e.by, str(e)) == (3, "short by 3")
else: assert False
try: read("{")
except json.JSONDecodeError as e: assert e.pos == 1
else: assert False
mine = KeyError("k")
def fail(): raise mine
assert attempt(fail) is mine
""",
        ("(ValueError)", "(TypeError)"),
    ),
    "callback": (
        """
import functools
def memo(f): return functools.wraps(f)(functools.cache(f))
def best(items, key): return max(items, key=key)
def each(items, f): [f(item, last=item == items[-1]) for item in items]
""",
        """
from unittest.mock import Mock
calls = []
@memo
def fib(n):
    calls.append(n)
    return n if n < 2 else fib(n - 1) + fib(n - 2)
assert fib(10) == 55 and len(calls) == 11 and fib.__name__ == "fib"
assert best(["a", "ccc"], len) == "ccc" and best(["a", "B"], key=str.lower) == "B"
each([1, 2], spy := Mock())
spy.assert_called_with(2, last=True)
""",
        ("functools.cache(f)", "lambda n: f(n)"),
    ),
    "in place": (
        """
def change(grid, seen, table, queue, data):
    for row in grid: row.reverse()
    seen.add(1); table["k"].append(grid[0]); queue.append(3); data[0] = 65
    raise IndexError
""",
        """
from collections import defaultdict, deque
row = [1, 2]
grid, seen, table, queue = [row, [3, 4]], set(), defaultdict(list), deque([1, 2], 2)
try: change(grid, seen, table, queue, data := bytearray(b"a"))
except IndexError: pass
assert grid == [[2, 1], [4, 3]] and grid[0] is row is table["k"][0]
assert (seen, list(queue), data) == ({1}, [2, 3], b"A")
""",
        ("row.reverse()", "row = row[::-1]"),
    ),
    "the tests' nodes": (
        """
def prepend(head, value):
    head.next = Node(head.value, head.next); head.value = value
    return head
""",
        """
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
head = prepend(Node(1), 0)
assert (head.value, head.next.value, type(head.next)) == (0, 1, Node)
""",
        ("head.value = value", "pass"),
    ),
    "operators": (
        """
import dataclasses, enum, collections
@dataclasses.dataclass(frozen=True, order=True)
class V:
    x: int
    def __add__(a, b): return V(a.x + b.x)
    def __mul__(a, k): return V(a.x * k)
    __rmul__ = __mul__
    def __abs__(a): return abs(a.x)
class Colour(enum.IntEnum): RED = 1; BLUE = 2
P = collections.namedtuple("P", "x y")
class Evens:
    def issuperset(self, items): return all(n in self for n in items)
    def __contains__(self, n): return n % 2 == 0
def both(): return {V(1), V(-1), V(-2)}
""",
        """
assert V(1) + V(2) == V(3) == 3 * V(1) and (V(2) * 2).x == 4 and abs(V(-3)) == 3
assert sorted(both()) == [V(-2), V(-1), V(1)] and V(1) in both() and V(1) != 1
assert list(Colour) == [1, 2] and Colour(2) is Colour.BLUE and 5 - Colour["RED"] == 4
assert P(1, 2).y == 2 and P(1, 2) + (3,) == (1, 2, 3) and isinstance(P(1, 2), tuple)
assert 2 in Evens() and 3 not in Evens() and Evens().issuperset([4])
""",
        ("a.x * k", "a.x + k"),
    ),
    "values": (
        """
def same(x): return x
def double(array): array *= 2; return array.sum()
""",
        """
import datetime as d, decimal, fractions, pathlib, numpy as np
for x in [7**9000, -0.0, float("inf"), 1j, b"\\xff", "\\ud800\\n", (1, frozenset({2})), range(3),
          decimal.Decimal("1.10"), fractions.Fraction(1, 3), d.datetime(2020, 1, 2, 3), int,
          d.timedelta(1, 2), pathlib.Path("a"), np.float32(2), True, None]:
    assert same(x) == x and type(same(x)) is type(x)
loop = []; loop.append(loop)
assert same(loop) is loop
a = np.arange(4.0).reshape(2, 2)
assert double(a) == 12 and np.allclose(a, [[0, 2], [4, 6]])
""",
        ("array *= 2", "array = array * 2"),
    ),
    "console, context and coroutine": (
        """
import asyncio
def greet(): print("Hello", input())
class Quiet:
    def __enter__(self): return 1
    def __exit__(self, kind, *_): return kind is KeyError
async def later(x): await asyncio.sleep(0); return x
""",
        """
import asyncio, contextlib, io
from unittest.mock import patch
with contextlib.redirect_stdout(io.StringIO()) as out, patch("builtins.input", lambda: "Ann"):
    greet()
assert out.getvalue() == "Hello Ann\\n"
with Quiet() as one: raise KeyError
assert asyncio.run(later(one)) == 1
""",
        ("Hello", "Bye"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_works_in_one_process_works_in_two(name):
    program, test, change = CASES[name]
    assert code(program, test=test) == Score(1.0)
    wrong = code(program.replace(*change), test=test)
    assert wrong.value == 0 and "could not pass" not in wrong.detail


@pytest.mark.parametrize("name", [name for name in CASES if name != "values"])
def test_the_cases_pass_in_one_process(name):
    exec("".join(CASES[name][:2]), {"__name__": __name__})


def test_a_task_may_ask_for_a_built_ins_name():
    row = {"test_list": ["assert abs(sum(1, 2) - 3) < 1e-6"]}
    assert code("def sum(a, b): return a + b", **row) == Score(1.0)
    assert code("def sum(a, b): return 0\ndef abs(x): return 0", **row).value == 0


def test_the_programs_names_can_be_patched():
    test = """import solution
from unittest.mock import patch
with patch("solution.price", return_value=2): assert total(3) == 6
assert solution.total(3) == 3"""
    assert code("def price(): return 1\ndef total(n): return n * price()", test=test) == Score(1.0)
    assert code("def price(): return 1\ndef total(n): return n", test=test).value == 0


def test_many_calls_do_not_slow_each_other():
    test = "cases = [[n] for n in range(5000)]\nfor c in cases: assert f(c) == c * 2"
    assert code("def f(c): return c + c", test=test) == Score(1.0)


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ("return [4]", "wrong result: assert f() == 3 got [4]"),
        ("__import__('os')._exit(5)", "it exited with code 5 before the tests had finished"),
        ("assert False", "runtime error: AssertionError (line 1)"),
    ],
)
def test_the_detail_says_what_happened(body, detail):
    assert code(f"def f(): {body}", tests=["assert f() == 3"]).detail.endswith(detail)
