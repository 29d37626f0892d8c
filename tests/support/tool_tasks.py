"""A tiny model that can stumble on a tool call, and a small environment."""

import json

from support import tiny

CALLS = ["<search>sum</search>", "<python>print(4)</python>"]
PASSAGES = [{"title": "Sums", "text": "the sum is 4"}, {"title": "Rome", "text": "a city"}]


def calling_model(folder):
    """Each whole call is one token."""
    tiny.save_model(folder, vocab_size=tiny.VOCABULARY + len(CALLS), max_position_embeddings=2048)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(CALLS)
    tokenizer.save_pretrained(folder)
    return str(folder)


def corpus(folder):
    (path := folder / "corpus.jsonl").write_text("".join(json.dumps(p) + "\n" for p in PASSAGES))
    return str(path)


class Digits:
    """Two turns, each rewarded by its digits."""

    def reset(self, task):
        self.left = 2
        return "count"

    def step(self, text):
        self.left -= 1
        return "more", sum(map(str.isdigit, text)) / 6, not self.left
