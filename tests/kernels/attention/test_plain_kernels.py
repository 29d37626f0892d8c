import pytest
import torch
from support import plain_attention

from reinforge.models.attention.decoding import DecodingAttention
from reinforge.models.attention.tiles import TreeAttention

GROUPS = [(30, [1, 9, 25]), (0, [1]), (24, [3, 40]), (0, [12, 2]), (11, [4])]


@pytest.mark.parametrize("rule", plain_attention.RULES)
@pytest.mark.parametrize(
    ("tree", "widths"), [(plain_attention.update_tree, 16), (plain_attention.prefill_tree, 8)]
)
def test_tree_attention_equals_a_loop(tree, widths, rule):
    branches, slots = tree()
    tensors = plain_attention.tensors(branches, slots, widths=(16, widths))
    attend = TreeAttention(branches, torch.device("cpu"))
    plain_attention.assert_same_values_and_gradients(
        attend, branches, *tensors, plain_attention.make_rule(rule, 4)
    )


@pytest.mark.parametrize(
    ("dtype", "limits"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.float16, {"_GATHERED_ENTRIES": 5000}),
    ],
)
@pytest.mark.parametrize("widths", [(16, 16), (24, 8)])
@torch.no_grad()
def test_decoding_equals_a_loop(widths, dtype, limits, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(f"reinforge.models.attention.decoding.{name}", value)
    batch, branches, slots = plain_attention.decode_batch(GROUPS)
    attend, tensors = (
        DecodingAttention(batch),
        plain_attention.tensors(branches, slots, (6, 2), widths, dtype),
    )
    for name in plain_attention.RULES:  # one `Attend` serves layers of every kind
        rule = plain_attention.make_rule(name, 6)
        plain_attention.assert_near(
            attend(None, *tensors, rule), plain_attention.loop(branches, *tensors, rule), dtype
        )
