"""Encoder-decoder policies against transformers' own forward."""

import functools
import math

import pytest
import torch
from support import builders, model_checks, tiny
from support.ci_cases import in_ci
from transformers import AutoModelForSeq2SeqLM

import reinforge
from reinforge.config.settings import ModelSettings
from reinforge.core.errors import UserError
from reinforge.core.records import Task
from reinforge.core.virtual_tokens import for_encoder
from reinforge.models.files.source import open_model
from reinforge.models.text.chat import Chat
from reinforge.sampling.decoders.choice import Capacity, make_decoder

# The second starts as the first does, which an encoder must not share.
INPUTS = [(5, 6, 7, 8, 9, 10, 2), (5, 6, 7, 2), (20, 2)]
REPLIES = [
    [(11, 12, 13), (11, 14), (15,), (11, 12, 13)],
    [(11, 12, 13, 9, 9), (16, 2)],
    [(7,), (8,)],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda kind: tiny.save_seq2seq(tmp_path_factory.mktemp(kind), kind))


def batch():
    contexts = [builders.prompt(for_encoder(ids)) for ids in INPUTS]
    groups = zip(contexts, REPLIES, strict=True)
    return builders.batch(
        *([builders.episode(c, r, i) for i, r in enumerate(rs)] for c, rs in groups)
    )


def own_logprobs(model, source, reply):
    logits = model(input_ids=torch.tensor([source]), labels=torch.tensor([reply])).logits[0]
    return logits.log_softmax(-1)[range(len(reply)), list(reply)]


def assert_exact(network, folder, **options):
    model = model_checks.own_model(AutoModelForSeq2SeqLM, folder, network)

    def logprobs_of(episode):
        (turn,) = episode.turns
        return own_logprobs(model, turn.parent.ids[1:-1], turn.ids)

    model_checks.assert_learns_as(network, model, batch(), logprobs_of, **options)


@pytest.mark.parametrize("adapter", [None, {"name": "lora"}], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["t5", "flan", "bart"])
def test_log_probabilities_and_gradients_equal_the_models_own(folder, kind, adapter):
    network = tiny.network(folder(kind), adapter=adapter)
    assert network.fast
    assert_exact(network, folder(kind))


def test_small_micro_batches_and_recomputed_layers_change_nothing(folder):
    network = tiny.network(folder("flan"))
    network.checkpoint_activations()
    assert_exact(network, folder("flan"), budget=12)


@pytest.mark.parametrize(
    ("kind", "cache", "fast"),
    [("t5", 4096, True), ("flan", 30, True), ("bart", 4096, True), ("t5", 4096, False)],
)
def test_sampled_log_probabilities_equal_the_models_own(folder, kind, cache, fast):
    network, model = tiny.network(folder(kind)), AutoModelForSeq2SeqLM.from_pretrained(folder(kind))
    network.fast = fast
    starts = [(), (), (), (), (11, 12)]  # the last goes on with a reply
    pairs = [(source, start) for source in INPUTS for start in starts] + [((9, 2), ())]
    lengths = (2, 2, 2, 2, 2, 6, 3, 4, 1)  # the first input's rows all end early
    replies = model_checks.sample(network, [for_encoder(s) + t for s, t in pairs], cache, lengths)
    for (source, start), reply in zip(pairs, replies, strict=True):
        expected = own_logprobs(model, source, start + reply.ids)[len(start) :]
        assert reply.draw.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@torch.no_grad()
def test_a_draft_is_checked_with_the_models_own_logits(folder):
    decoder = make_decoder(tiny.network(folder("t5")), Capacity(100, 0))
    assert decoder.admit("row", (*for_encoder(INPUTS[0]), 11, 12), 4)
    found = torch.cat(list(decoder.logits_along("row", 3))).log_softmax(-1)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder("t5"))
    expected = own_logprobs(model, INPUTS[0], (11, 12, 13))
    torch.testing.assert_close(found[range(3), [11, 12, 13]], expected)


def test_each_input_is_encoded_and_projected_once_per_group(folder):
    network, keys = tiny.network(folder("t5")), []
    encoded, decoded = map(model_checks.rows_seen, (network.model.encoder, network.model.decoder))
    projection = network.model.decoder.block[0].layer[1].EncDecAttention.k
    projection.register_forward_pre_hook(lambda _, x: keys.append(len(x[0])))
    model_checks.sample(network, [for_encoder(ids) for ids in INPUTS for _ in range(4)])
    assert (encoded, keys, decoded) == ([3], [3], [12, 9, 6, 6, 3, 3])
    builders.learn(network, batch())
    assert (encoded, keys) == ([3, 3], [3, 3])


@torch.no_grad()
def test_the_attention_summary_is_that_of_the_models_own_maps(folder):
    network = tiny.network(folder("t5"))
    model = AutoModelForSeq2SeqLM.from_pretrained(folder("t5"), attn_implementation="eager")
    sequences = [(*for_encoder(ids), *reply) for ids in INPUTS[:2] for reply in [(11, 12), (9,)]]
    _, _, attention, paths = network.outputs(sequences, with_stats=True)
    ids = {"input_ids": torch.tensor([INPUTS[1]]), "decoder_input_ids": torch.tensor([[0, 11, 12]])}
    own = model(**ids, output_attentions=True)
    cross, causal = (torch.cat(m)[:, :, -1] for m in (own.cross_attentions, own.decoder_attentions))
    by_distance = torch.cat([cross, causal], -1).mean((0, 1)).flip(0) / 2
    entropy, weights, distances = (x[paths[2][-1]] for x in attention)
    torch.testing.assert_close(torch.zeros(7).index_add(0, distances - 1, weights), by_distance)
    expected = sum(torch.special.entr(x).sum(-1).mean() for x in (cross, causal)) / 2
    torch.testing.assert_close(entropy, expected)


def test_the_encoders_input_keeps_its_end_token(folder):
    chat = Chat(open_model(ModelSettings(name=folder("t5"))))
    ids = chat.encode(Task("", "01"))
    assert ids[1:-1] == (5, 6, tiny.END)
    assert chat.decode(ids) == "01"


@pytest.mark.parametrize(
    ("recipe", "replies"),
    [("sft", {"completion": "ab"}), ("dpo", {"chosen": "a", "rejected": "b"})],
)
def test_fixed_replies_are_the_decoders_targets(folder, job, recipe, replies):
    del job["reward"]
    data, model = [{"prompt": "01"} | replies], AutoModelForSeq2SeqLM.from_pretrained(folder("t5"))
    job = builders.changed(job, "rollout.prompts=1", model=folder("t5"), data=data, steps=2)
    first, second = (row["loss"] for row in reinforge.train(**job, recipe=recipe).metrics)
    own = -own_logprobs(model, (5, 6, tiny.END), (15, 16, tiny.END)).mean().item()
    assert first == pytest.approx(own if recipe == "sft" else math.log(2), rel=1e-4)
    assert second < first


def test_text_with_no_prompt_is_refused(folder):
    with pytest.raises(UserError, match="needs a prompt for its encoder"):
        builders.learn(tiny.network(folder("t5")), builders.random_batch())


def test_it_learns(folder, job):
    run = reinforge.train(
        **builders.changed(job, builders.RECOMPUTED, model=folder("flan"), steps=6)
    )
    first = run.metrics[0]["reward"]
    assert reinforge.evaluate(run, data=job["data"]).mean_reward > first + 0.2
    assert max(row["logprob_gap"] for row in run.metrics) < 1e-4


@pytest.mark.parametrize(
    "more", in_ci([[], ["model.adapter=lora"]], [["model.adapter=lora"]]), ids=["full", "lora"]
)
def test_a_run_resumes_and_exports(folder, job, tmp_path, more):
    job = builders.changed(
        job, *more, "objective.terms.kl.weight=0.01", model=folder("flan"), steps=2
    )
    run = reinforge.train(**job)
    reinforge.train(**job | {"out": tmp_path / "halves", "steps": 1})
    reinforge.train(**job | {"out": tmp_path / "halves", "resume": True})
    assert builders.final_weights(tmp_path / "halves") == builders.final_weights(run.path)

    exported = AutoModelForSeq2SeqLM.from_pretrained(
        reinforge.export(run, tmp_path / "x", merge=True)
    )
    settings = {"adapter": {"name": "lora"}} if more else {}
    trained = tiny.loaded(folder("flan"), checkpoint=str(run.checkpoint("last")), **settings)
    hidden, _, _, (path,) = trained.outputs([(*for_encoder(INPUTS[0]), 11, 12)])
    ids = {"input_ids": torch.tensor([INPUTS[0]]), "labels": torch.tensor([[11, 12, 13]])}
    expected = trained.head(hidden[path[-3:]])
    torch.testing.assert_close(exported(**ids).logits[0], expected, atol=1e-4, rtol=0)
    assert exported.generate(ids["input_ids"], max_new_tokens=2)[0, 0] == tiny.PAD
