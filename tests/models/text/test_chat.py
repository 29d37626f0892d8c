import pytest
from support import tiny

from reinforge import Task, UserError
from reinforge.config.settings import ModelSettings
from reinforge.models.files.source import open_model
from reinforge.models.text.chat import Chat
from reinforge.models.text.reasoning import ParsedReply


def chat_of(folder, use_template=None, **settings):
    return Chat(open_model(ModelSettings(name=folder, **settings)), use_template)


def ids(text):
    return tuple(tiny.tokenizer()(text, add_special_tokens=False)["input_ids"])


@pytest.mark.parametrize(
    ("template", "use_template", "expected"),
    [
        (tiny.TEMPLATE, None, "<s>u:hi<|end|>a:"),
        (tiny.TEMPLATE, False, "<s>hi"),
        (None, None, "<s>hi"),
    ],
)
def test_there_is_exactly_one_start_token(tiny_model, template, use_template, expected):
    chat = chat_of(tiny_model(template=template), use_template)
    assert chat.encode(Task("", "hi")) == ids(expected)


def test_the_templates_end_of_turn_is_a_stop_id(tiny_model):
    assert chat_of(tiny_model()).stop_ids == {tiny.END, tiny.TURN_END}


def test_prompt_and_reply_meet_in_token_space(job, tmp_path):
    from support.builders import RECOMPUTED, changed

    import reinforge

    folder = tiny.save_model(tmp_path / "fusing", template=None, vocab_size=tiny.VOCABULARY + 1)
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_tokens([" r"])  # encoding "colour: " and "r" together would fuse them
    tokenizer.save_pretrained(folder)
    seen = []

    def keep(episode):
        seen.append(episode.turns[0])
        return len(episode.completion)

    more = {"model": folder, "data": ["colour: "], "reward": keep, "steps": 1}
    run = reinforge.train(**changed(job, RECOMPUTED, "rollout.group_size=64", **more))
    assert any(turn.ids[:1] == ids("r") for turn in seen)
    assert {turn.parent.ids for turn in seen} == {ids("<s>colour: ")}
    assert run.metrics[0]["logprob_gap"] < 1e-5


def test_a_base_model_gets_a_system_prompt_as_text_and_refuses_a_dialogue(tiny_model):
    chat = chat_of(tiny_model(template=None))
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
    assert chat.render(Task("", messages)) == "be brief\n\nhi"
    with pytest.raises(UserError, match=r"line 3.*no chat template"):
        chat.render(Task("", [*messages, *messages], origin="line 3"))


@pytest.mark.parametrize(
    ("think", "reply", "expected"),
    [
        (False, "4 2", ParsedReply("4 2")),
        (False, "<think>is it 7?</think>\n42", ParsedReply("42", "is it 7?")),
        (False, "<think>it is 42", ParsedReply("", "it is 42", answered=False)),
        (True, "is it 7?</think>42", ParsedReply("42", "is it 7?")),
        (True, "it is 42", ParsedReply("", "it is 42", answered=False)),
    ],
)
def test_rewards_see_the_text_after_the_reasoning(tiny_model, think, reply, expected):
    chat = chat_of(tiny_model(), template_args={"think": think})
    assert chat.read(chat.encode(Task("", "hi")), ids(reply)) == expected


def test_a_template_argument_that_nothing_reads_is_named(tiny_model, caplog):
    chat_of(tiny_model(), template_args={"think": True, "thnk": True})
    assert "template_args.thnk" in caplog.text and "template_args.think" not in caplog.text
