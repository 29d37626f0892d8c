import asyncio
import threading

import pytest
import torch
import transformers
from pytest import approx
from support import tiny
from support.grading import TASK, grade, rewards

from reinforge.core.errors import UserError
from reinforge.core.records import Episode, Exchange, Task
from reinforge.core.scores import Status
from reinforge.rewards.judges.backends.local_model import LocalJudge
from reinforge.rewards.judges.questions import Question


@pytest.fixture
def classifier(tmp_path):
    def make(labels, template=tiny.TEMPLATE):
        config = transformers.GPT2Config(
            vocab_size=tiny.VOCABULARY,
            **tiny.ARCHITECTURES["gpt2"] | {"n_positions": 48},
            id2label=dict(enumerate(labels)),
            pad_token_id=tiny.PAD,
            initializer_range=0.3,
        )
        torch.manual_seed(0)
        model = transformers.GPT2ForSequenceClassification(config).eval()
        model.save_pretrained(tmp_path)
        (tokenizer := tiny.tokenizer(template)).save_pretrained(tmp_path)

        def logits(text):
            ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
            return model(ids).logits[0].detach()

        return {"name": "reward_model", "model": str(tmp_path), "device": "cpu"}, logits

    return make


def test_a_reward_model_reads_the_chat_whatever_its_neighbours(classifier):
    spec, logits = classifier(["reward"])
    expected = [
        float(logits(f"<s>u:{TASK.prompt}<|end|>a:{r}<|end|>")) for r in ("4", "it is four")
    ]
    assert [e.reward for e in grade(rewards(it=spec), "4", "it is four")] == approx(expected)


def test_a_classifier_gives_the_probability_of_the_named_label(classifier):
    spec, logits = classifier(["bad", "good"], template=None)
    (episode,) = grade(rewards(it=spec | {"label": "good"}), "fine")
    assert episode.reward == approx(float(logits("<s>fine").softmax(0)[1]))
    with pytest.raises(UserError, match="Choose from: bad, good"):
        asyncio.run(rewards(it=spec).check([TASK]))


def test_a_text_that_is_too_long_is_ungraded_unless_it_may_be_cut(classifier):
    spec, _ = classifier(["reward"])
    assert "truncate=true" in grade(rewards(it=spec), "a" * 60)[0].scores["it"].detail
    assert grade(rewards(it=spec | {"truncate": True}), "a" * 60)[0].reward is not None


def test_each_step_is_scored_with_those_before_it(classifier):
    spec, logits = classifier(["reward"])
    (episode,) = grade(rewards(it=spec | {"steps": "\n", "layout": "reply"}), "ab\nc")
    expected = [0, float(logits("<s>ab")), 0, float(logits("<s>ab\nc"))]
    assert (episode.reward, list(episode.token_rewards)) == (0, approx(expected))


def test_a_model_without_a_trained_head_is_refused(tiny_model):
    with pytest.raises(UserError, match="would be random"):
        asyncio.run(rewards(it={"name": "reward_model", "model": tiny_model()}).check([TASK]))


def test_a_local_judge_writes_what_generate_does_and_leaves_the_global_generator(tiny_model):
    judge = LocalJudge("reward.it", tiny_model(), "cpu", trust=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    ids = tiny.tokenizer()("u:hi<|end|>a:", return_tensors="pt")["input_ids"]
    written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    state, going = torch.get_rng_state(), threading.Event()
    assert judge.answer(Question("hi", 6), going).text == tiny.tokenizer().decode(written)
    sampled = [judge.answer(Question("hi", 6, 1.0, seed), going).text for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert torch.equal(state, torch.get_rng_state())


def test_a_local_judge_that_babbles_gives_no_score(tiny_model):
    spec = {"name": "judge", "model": tiny_model(max_position_embeddings=2048), "max_tokens": 4}
    (episode,) = grade(rewards(it=spec), "4")
    assert (episode.reward, episode.scores["it"].status) == (None, Status.ERROR)
    assert "cut off" in episode.scores["it"].detail


def test_a_reward_model_reads_every_turn_and_the_rows_template_arguments(classifier):
    spec, logits = classifier(["reward"], "{{ mode }}" + tiny.TEMPLATE)
    asked = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    task = Task("t", asked, template_args={"mode": "m"})
    exchanges = (Exchange("1", observation="no"), Exchange("2"))
    episode = Episode(task, (), completion="2", exchanges=exchanges)
    (episode,) = grade(rewards(it=spec), episode)
    text = "m<s>s:s<|end|>u:q<|end|>a:1<|end|>u:no<|end|>a:2<|end|>"
    assert episode.reward == approx(float(logits(text)))
