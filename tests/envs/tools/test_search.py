"""Search over a corpus, by a retriever, and as a model imagines it."""

import contextlib
import gzip
import json
import math
import random
import re

import pytest
from support import builders
from support.grading import MockServer
from support.tool_calls import results, serving

from reinforge.config.schedules import Schedule
from reinforge.config.settings import PartSpec
from reinforge.core.errors import ReinforgeError, UserError
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.envs.tools import retrieval
from reinforge.envs.tools.corpus import Passage
from reinforge.envs.tools.retrieval import search
from reinforge.envs.tools.search_simulator import simulated_search

pytest.importorskip("bm25s")

FOUND = "Doc 1(Title: Owls) Owls hunt at night."
ROWS = [
    {"title": "Bees", "text": "Bees make honey."},
    {"title": "Owls", "text": "Owls hunt at night."},
]


@pytest.fixture(autouse=True)
def short_waits_and_no_key(monkeypatch):
    monkeypatch.setattr(retrieval, "_WAITS", (0, 0, 0))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def searched(*queries, **settings):
    with contextlib.closing(search(**settings)) as box:
        return results(box, *queries)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "content", "found"),
    [
        ("a.jsonl", lines(ROWS + ROWS), FOUND),
        ("a.jsonl.gz", gzip.compress(lines(ROWS).encode()), FOUND),
        ("a.json", json.dumps({"documents": ROWS}), FOUND),
        ("a.json", json.dumps(["Bees make honey.", "At night."]), "Doc 1: At night."),
        (
            "a.jsonl",
            lines({"id": 1, "contents": f"{r['title']}\n{r['text']}"} for r in ROWS),
            FOUND,
        ),
        (
            "a.tsv",
            "id\ttext\ttitle\n1\tBees make honey.\tBees\n2\tOwls hunt at night.\tOwls\n",
            FOUND,
        ),
        ("a.csv", "Title,Abstract\nBees,Bees make honey.\nOwls,Owls hunt at night.\n", FOUND),
        ("a.csv", "animal,hunts\nbee,never\nowl,at night\n", "Doc 1: animal: owl; hunts: at night"),
        ("a.md", "# Bees\nBees make honey.\n\n## Owls\n\nOwls hunt\nat night.\n", FOUND),
        ("Owls.txt", "Bees make honey.\r\nOwls hunt at night.\r\n".encode("utf-16"), FOUND),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_corpus_is_read_as_people_keep_it(tmp_path, name, content, found):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert searched("NIGHT?", corpus=str(tmp_path / name)) == [found]


def test_a_folder_is_searched_through(tmp_path, caplog):
    import pyarrow.parquet

    (tmp_path / "deep").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "deep" / "a.parquet")
    (tmp_path / "cats.txt").write_text("Cats nap.")
    (tmp_path / ".hidden.txt").write_text("Cats hunt.")
    (tmp_path / "scan.pdf").write_text("Cats")
    assert searched("hunt", "cats", "dogs", " ", corpus=str(tmp_path)) == [
        *(FOUND, "Doc 1(Title: cats) Cats nap.", "Nothing was found.", "ERROR The query is empty.")
    ]
    assert "scan.pdf" in caplog.text


def test_columns_can_be_chosen_and_long_passages_are_split(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(
        lines([{"text": "no", "q": "a b", "r": {"s": "c d e"}}])
    )
    found = searched("a", "e", "no", corpus=str(file), columns=["q", "r.s"], words=4)
    assert found == ["Doc 1: a b c", "Doc 1: d e", "Nothing was found."]


def test_scripts_other_than_latin_are_searched(tmp_path):
    texts = ["北京是中国的首都。", "京都在日本北部吗？", "दिल्ली भारत की राजधानी है", "Straße «Köln»"]
    (file := tmp_path / "a.json").write_text(json.dumps(texts))
    found = searched("北京在哪里", "राजधानी?", "köln", "STRASSE", corpus=str(file), top_k=1)
    assert found == [f"Doc 1: {texts[i]}" for i in (0, 2, 3, 3)]


def test_a_bad_corpus_is_refused(tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    (file := tmp_path / "a.jsonl").write_text(lines(ROWS))
    for settings, problem in [
        ({}, "needs either a corpus"),
        ({"corpus": str(tmp_path / "b.jsonl")}, "corpus: There is no file.*Did you mean 'a.jsonl'"),
        ({"corpus": str(tmp_path / "empty.txt")}, "holds no text"),
        ({"corpus": str(tmp_path / "paper.pdf")}, "Convert it"),
        ({"corpus": str(file), "columns": ["texts"]}, "Did you mean 'text'"),
        ({"corpus": str(file), "timeout": 3}, "is for a retriever"),
        ({"url": "localhost"}, "not a URL"),
    ]:
        with pytest.raises(UserError, match=problem):
            search(**settings)


def test_the_order_is_that_of_the_bm25_formula():
    rng = random.Random(0)
    texts = [rng.choices("abcdefghijklmnop", range(1, 17), k=rng.randint(3, 30)) for _ in range(60)]
    index = retrieval.Index([Passage("", " ".join(text)) for text in texts])
    mean = sum(map(len, texts)) / len(texts)

    def score(text, query):
        total = 0
        for term in query:
            holders, count = sum(term in other for other in texts), text.count(term)
            rarity = math.log(1 + (len(texts) - holders + 0.5) / (holders + 0.5))
            total += rarity * count / (count + 1.5 * (0.25 + 0.75 * len(text) / mean))
        return total

    for query in ("a", "bc", "aip", "dek"):
        found = [score(p.text.split(), query) for p in index.find(" ".join(query), 5)]
        assert found == pytest.approx(sorted(score(t, query) for t in texts)[:-6:-1], rel=1e-5)


def test_recall_on_xquad(shared_data):
    file = shared_data / "xquad" / "xquad.en.json"
    paragraphs = [p for a in json.loads(file.read_text())["data"] for p in a["paragraphs"]]
    asked = [(q, " ".join(p["context"].split())) for p in paragraphs for q in p["qas"]]
    found = searched(*(q["question"] for q, _ in asked), corpus=str(file))
    first = own = answered = 0
    for (question, context), result in zip(asked, found, strict=True):
        texts = re.findall(r"^Doc \d\(Title: \S+\) (.*)", result, re.MULTILINE)
        first += bool(texts) and texts[0] in context
        own += any(text in context for text in texts)
        answered += " ".join(question["answers"][0]["text"].split()) in " ".join(texts)
    print(
        f"of {len(asked)}: own paragraph first {first}, in three {own}; answer in three {answered}"
    )
    assert len(asked) == 1190 and min(own, answered) / len(asked) > 0.95


def test_a_retriever_is_asked_and_read_in_search_r1s_format():
    bodies, statuses = [], iter([200, 503, 200, 500, 500, 500])

    def respond(body):
        bodies.append(body)
        hits = [{"document": {"id": "7", "contents": '"Owls"\nThey hunt.'}, "score": 2}, ROWS[0]]
        return next(statuses), {"result": [hits]}

    with serving(respond) as url, contextlib.closing(search(url=url, top_k=2)) as box:
        wanted = 'Doc 1(Title: "Owls") They hunt.\nDoc 2(Title: Bees) Bees make honey.'
        assert results(box, "owls") == [wanted]
        assert bodies[1:] == [{"queries": ["owls"], "topk": 2, "return_scores": True}] * 2
        with pytest.raises(ReinforgeError, match="answered 500"):  # and no observation
            results(box, "owls")


def test_a_server_that_is_no_retriever_is_refused_at_the_start():
    with (
        serving(lambda _: (200, {"hits": []})) as url,
        pytest.raises(UserError, match="R1's format"),
    ):
        search(url=url)


def imagining(server, **settings):
    return contextlib.closing(simulated_search(model="m", url=server.url, **settings))


def test_simulated_results_look_like_real_ones():
    written = (
        "<think>Doc 1: no</think>Sure!\n**Doc 1:** Ada\nwrote it.\n\nDoc 2: Two.\nDoc 3: Three."
    )
    with MockServer(lambda _: written) as server, imagining(server, top_k=2) as box:
        assert results(box, "author {answer}") == ["Doc 1: Ada wrote it.\nDoc 2: Two."]
    for shown in ("Who wrote it?", "is: Ada", "for: author {answer}", "2 useful results"):
        assert shown in server.questions[-1]
    assert box.schemas()[0].name == "search"


def test_noise_follows_its_schedule_and_the_seed():
    noise = Schedule(steps=[0, 100], values=[0, 1])
    with (
        MockServer(str) as server,
        imagining(server, noise=noise, prompt="{quality} {query}") as box,
    ):

        def noisy(step, count, seed=0):
            return ["noisy" in r for r in results(box, *["q"] * count, step=step, seed=seed)]

        assert not any(noisy(0, 10)) and all(noisy(100, 10))
        assert 12 <= sum(noisy(25, 100)) <= 38
        assert noisy(50, 12) == noisy(50, 12) != noisy(50, 12, seed=1)


def test_a_simulator_that_is_down_is_no_observation():
    answers = iter(["yes"])
    with MockServer(lambda _: next(answers, (400, {}, "no"))) as server:
        with imagining(server) as box, pytest.raises(ReinforgeError, match="gave no answer"):
            results(box, "q")
        with pytest.raises(UserError, match=r"answered 400.*Check the server"):
            imagining(server)


def test_a_local_model_simulates_repeatably(tiny_model):
    with contextlib.closing(
        simulated_search(model=str(tiny_model()), max_tokens=8, prompt="{query}")
    ) as box:
        first, again, other = (results(box, "q", seed=seed) for seed in (1, 1, 2))
    assert first == again != other and first[0].startswith("Doc 1")
    with pytest.raises(UserError, match="retries is for a server"):
        simulated_search(model=str(tiny_model()), retries=0)


def test_a_schedule_is_followed_or_else_refused_at_the_start(tmp_path):
    (file := tmp_path / "owls.txt").write_text("Owls hunt.\nOwls sleep.\nOwls hoot.")
    rising = {"steps": [0, 10], "values": [1, 3]}

    def env_factory(**options):
        tool = PartSpec(name="search", corpus=str(file), **options)
        return EnvFactory(builders.settings().model_copy(update={"tool": {"search": tool}}))

    with env_factory(top_k=rising) as made:
        found = [results(made.toolboxes[0], "owls", step=step)[0] for step in (0, 10)]
    assert [text.count("Doc ") for text in found] == [1, 3]
    with pytest.raises(UserError, match=r"tool\.search\.words cannot be a schedule"):
        env_factory(words=rising)
