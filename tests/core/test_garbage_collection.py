import gc
import sys

import pytest

from reinforge.core import garbage_collection


@pytest.mark.parametrize("is_command", [False, True])
def test_only_a_command_keeps_its_imports_from_the_collector(is_command, monkeypatch):
    monkeypatch.setattr(garbage_collection, "_is_command", is_command)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    frozen = []
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append(True))
    with pytest.raises(ImportError), garbage_collection.importing_torch():
        assert gc.isenabled() != is_command
        raise ImportError
    assert gc.isenabled() and bool(frozen) == is_command
