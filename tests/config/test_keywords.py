import pytest

from reinforge.config.keywords import called_from_python, on_command_line
from reinforge.core.errors import UserError


@called_from_python
def fail(message, *, data=None, recipe=None, out=None, set=None):
    raise UserError(message)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Give it with --data.", "Give it with data=."),
        ("Use --set optim.lr=1.5e-5, or not.", 'Use set=["optim.lr=1.5e-5"], or not.'),
        ("Use --set a.b=VALUE.", 'Use set=["a.b=VALUE"].'),
        ("Train with --recipe sft.", 'Train with recipe="sft".'),
        ("Leave out --host and --data-parallel.", "Leave out --host and --data-parallel."),
        ("Change --out: reinforge eval --data x", "Change out=: reinforge eval --data x"),
    ],
)
def test_a_python_caller_is_told_keywords_in_place_of_flags(written, shown):
    with pytest.raises(UserError) as raised:
        fail(written)
    assert str(raised.value) == shown


def test_the_command_line_keeps_its_flags():
    token = on_command_line.set(True)
    try:
        with pytest.raises(UserError, match="with --data"):
            fail("Give it with --data.")
    finally:
        on_command_line.reset(token)
