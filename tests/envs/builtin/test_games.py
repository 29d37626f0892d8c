"""The games against their rules, and scripted players that see only what the policy sees."""

import itertools
import random
import re
from collections import Counter, deque

import pytest
from support.tool_calls import task_with

from reinforge.core.errors import UserError
from reinforge.envs.builtin import wordle_env
from reinforge.envs.builtin.maze_env import frozen_lake, maze
from reinforge.envs.builtin.sokoban_env import sokoban
from reinforge.envs.builtin.wordle_env import wordle

STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
WORDS = wordle_env._DEFAULT_WORDS.read_text().split()


def started(kind, seed=0, answer=None, map=None, **settings):
    game = kind(seed, **settings)
    return game, game.reset(task_with(answer, map=map))


def board(observation):
    rows = [line.split() for line in observation.splitlines() if re.fullmatch(r"\S( \S)+", line)]
    return {(r, c): sign for r, row in enumerate(rows) for c, sign in enumerate(row)}


def shortest(observation, pushes):
    """Breadth first, over the player's place and the boxes'."""
    cells = board(observation)

    def where(signs):
        return frozenset(cell for cell, sign in cells.items() if sign in signs)

    (at,), floor = where("PS"), where("_OX*PS" if pushes else "_PG")
    waiting, seen = deque([(at, where("X*"), [])]), set()
    while waiting:
        at, boxes, moves = waiting.popleft()
        if (boxes == where("O*S")) if pushes else (cells[at] == "G"):
            return moves
        for move, (down, right) in STEPS.items():
            to, past = (at[0] + down, at[1] + right), (at[0] + 2 * down, at[1] + 2 * right)
            if to in floor and (to not in boxes or (past in floor and past not in boxes)):
                state = to, boxes - {to} | {past} if to in boxes else boxes
                if state not in seen:
                    seen.add(state)
                    waiting.append((*state, [*moves, move]))
    raise AssertionError(f"no solution:\n{observation}")


def plain_marks(guess, secret):
    left, marks = list(secret), ["X"] * len(guess)
    for i, letter in enumerate(guess):
        if letter == secret[i]:
            marks[i], left[i] = "G", None
    for i, letter in enumerate(guess):
        if marks[i] != "G" and letter in left:
            marks[i], left[left.index(letter)] = "Y", None
    return "".join(marks)


@pytest.mark.parametrize(
    ("secret", "guess", "marks"),
    [
        ("abide", "speed", "X X Y X Y"),
        ("erase", "speed", "Y X Y Y X"),
        ("steal", "speed", "G X G X X"),
        ("crepe", "speed", "X Y G Y X"),
        ("those", "geese", "X X X G G"),
        ("robot", "floor", "X X Y G Y"),
    ],
)
def test_wordle_marks_repeated_letters_as_on_paper(secret, guess, marks):
    game, _ = started(wordle, answer=secret)
    assert game.step(guess) == (f"{' '.join(guess)}\n{marks}\nGuesses left: 5.", 0, False)


def test_wordle_marks_every_short_word_as_two_plain_passes_do():
    words = ["".join(letters) for letters in itertools.product("abc", repeat=4)]
    assert all(wordle_env.marks(a, b) == plain_marks(a, b) for a in words for b in words)


def test_wordle_is_won_by_a_player_that_rules_words_out():
    assert len(set(WORDS)) == len(WORDS) > 500 and {len(word) for word in WORDS} == {5}
    secrets = set()
    for seed in range(30):
        (game, _), possible, total, done = started(wordle, seed, rewards="dense"), WORDS, 0, False
        while not done:
            common = Counter(letter for word in possible for letter in set(word))
            guess = max(possible, key=lambda word: sum(common[letter] for letter in set(word)))
            seen, reward, done = game.step(f"Maybe other words fit. <answer>{guess.upper()}")
            marks, total = seen.splitlines()[1].replace(" ", ""), total + reward
            possible = [word for word in possible if plain_marks(guess, word) == marks]
        assert seen.endswith("You have found it.") and total == pytest.approx(1)
        secrets.add(guess)
    assert len(secrets) > 25


def test_wordle_pays_only_for_a_better_guess_and_counts_invalid_turns():
    settings = {"rewards": "dense", "guesses": 4, "invalid_penalty": 0.5, "turn_penalty": 0.01}
    game, _ = started(wordle, answer="Crane", **settings)
    played = [game.step(text) for text in ("crown", "crown", "no", "crate")]
    assert [reward for _, reward, _ in played] == pytest.approx([0.49, -0.01, -0.51, 0.29])
    assert [done for *_, done in played] == [False, False, False, True]
    assert played[-1][0].endswith("It was crane.")


def test_wordle_takes_the_users_words(tmp_path):
    (file := tmp_path / "words.txt").write_text("Über\nöfen, über\n", encoding="utf-8")
    game, opening = started(wordle, words=str(file), strict=True)
    assert "4 letters" in opening and game.step("haus")[0].startswith("haus is not in my list")
    assert game.step("über")[2] or game.step("ÖFEN")[2]
    with pytest.raises(UserError, match="line 3: 'haus' could never be guessed"):
        game.check(task_with("haus"))
    with pytest.raises(UserError, match=r"line 3: .*'42' is not a word"):
        game.check(task_with(42))
    for words, problem in (("missing.txt", "cannot read"), (["a1"], "'a1'"), ([], "no words")):
        with pytest.raises(UserError, match=problem):
            wordle(words=words)


@pytest.mark.parametrize("rewards", ["sparse", "dense"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (maze, {}),
        (maze, {"size": 6}),
        (frozen_lake, {}),
        (frozen_lake, {"size": 7, "holes": 0.4}),
        (sokoban, {}),
        (sokoban, {"size": 7, "boxes": 2}),
    ],
)
def test_every_drawn_map_is_won_for_a_sum_of_one(kind, settings, rewards):
    openings = set()
    for seed in range(20):
        game, opening = started(kind, seed, rewards=rewards, **settings)
        assert opening == started(kind, seed, **settings)[1]
        _, paid, done = zip(*map(game.step, shortest(opening, kind is sokoban)), strict=True)
        assert sum(paid) == pytest.approx(1) and done[-1] and not any(done[:-1])
        if rewards == "sparse":
            assert paid[-1] == 1
        elif kind is not sokoban:
            assert paid == pytest.approx([1 / len(paid)] * len(paid))
        openings.add(opening)
    assert len(openings) > 15


def test_a_maze_is_a_tree_and_can_be_won_from_its_walls_alone():
    order = ["up", "right", "down", "left"]
    for seed in range(10):
        free = {cell for cell, sign in board(started(maze, seed)[1]).items() if sign != "#"}
        joins = sum(((r + 1, c) in free) + ((r, c + 1) in free) for r, c in free)
        assert (len(free), joins) == (17, 16)
        (game, seen), facing, reward = started(maze, seed, view="walls"), 0, 0
        for _ in range(2 * joins):  # a hand on the left wall passes each join at most twice
            walls = seen.rpartition("Walls:")[2]
            facing = next(i % 4 for i in range(facing - 1, facing + 3) if order[i % 4] not in walls)
            seen, reward, done = game.step(order[facing])
            if done:
                break
        assert reward == 1


def test_walls_stop_moves_and_circles_earn_nothing():
    game, opening = started(maze, map="_P#\n#_G", view="position", rewards="dense")
    assert opening.endswith("row 0, column 1. The goal is at row 1, column 2. Walls: up, right.")
    assert game.step("right")[:2] == (f"A wall stops the move right.\n{opening.splitlines()[1]}", 0)
    assert [game.step(move)[1] for move in ("left", "right", "down", "up")] == [
        -0.5,
        0.5,
        0.5,
        -0.5,
    ]


def test_moves_are_read_from_the_end_of_a_turn():
    game, _ = started(maze, map="P___G", invalid_penalty=0.1)
    assert game.step("Not left, nor up.\nNot down but **Right**.")[0] == "_ P _ _ G"
    assert game.step("<action>left</action> is right")[0] == "P _ _ _ G"
    assert game.step("Upward, alright?")[1:] == (-0.1, False)
    game, _ = started(maze, map="P___G", moves_per_turn=3)
    assert game.step("left?\nright || right || right || right")[0] == "_ _ _ P G"
    assert game.step("right, left")[1:] == (1, True)


def test_frozen_lake_plays_as_gymnasiums_does():
    gymnasium = pytest.importorskip("gymnasium")
    peer, rng = gymnasium.make("FrozenLake-v1", is_slippery=False), random.Random(0)
    rows = [
        row.tobytes().decode().translate(str.maketrans("SFH", "P_O")) for row in peer.unwrapped.desc
    ]
    endings = set()
    for _ in range(300):
        (game, _), done = started(frozen_lake, map=rows), False
        peer.reset()
        while not done:
            action = rng.choice([0, 1, 1, 1, 2, 2, 3])
            place, wanted, ended, *_ = peer.step(action)
            seen, reward, done = game.step(["left", "down", "right", "up"][action])
            assert (board(seen)[divmod(place, 4)], reward, done) == ("P", wanted, ended)
        endings.add(reward)
    assert endings == {0, 1}


def test_slippery_ice_goes_each_way_but_back_a_third_of_the_time():
    def landing(seed):
        game, _ = started(frozen_lake, seed, map="___\n_P_\n__G", slip=2 / 3)
        return next(cell for cell, sign in board(game.step("up")[0]).items() if sign == "P")

    counts = Counter(map(landing, range(900)))
    assert counts.keys() == {(0, 1), (1, 0), (1, 2)}
    assert all(abs(count - 300) < 45 for count in counts.values())


def test_a_fall_loses_the_progress_made_and_pays_back_no_detour():
    for moves, total in ((["right", "down"], 0), (["left", "down"], -0.5)):
        game, _ = started(frozen_lake, map="_P_G\nOOOO", rewards="dense")
        played = [game.step(move) for move in moves]
        assert sum(reward for _, reward, _ in played) == total and played[-1][2]


@pytest.mark.parametrize(
    ("before", "move", "after"),
    [
        ("PX_O", "right", "_PXO"),
        ("PXXOO", "right", "PXXOO"),  # two at once
        ("OPX#", "right", "OPX#"),
        ("OPX", "right", "OPX"),  # the edge is a wall
        ("_PXO", "left", "P_XO"),  # no pulling
        ("P*_XO", "right", "_SXXO"),
        ("PXO_XO", "right", "_P*_XO"),
        ("S_X_", "right", "OPX_"),
    ],
)
def test_sokoban_pushes_as_on_paper(before, move, after):
    seen, reward, done = started(sokoban, map=before)[0].step(move)
    assert (seen.splitlines()[-1], reward, done) == (" ".join(after), 0, False)


@pytest.mark.parametrize(
    ("kind", "given", "problem"),
    [
        (maze, "P#G", "has no way from P to G"),
        (maze, "PPG", "needs one P, and has 2"),
        (maze, "P_G\n_", "needs rows of one length"),
        (frozen_lake, "SFG", "has 'F'"),
        (sokoban, "PXXO", "has 2 boxes for 1 targets"),
        (sokoban, "P*", "has no box to move"),
    ],
)
def test_a_bad_map_is_refused_with_its_line(kind, given, problem):
    with pytest.raises(UserError, match=f"line 3: the map {problem}"):
        kind().check(task_with(map=given))


def test_too_many_boxes_are_refused():
    with pytest.raises(UserError, match=r"fewer env\.boxes"):
        sokoban(size=5, boxes=9)
