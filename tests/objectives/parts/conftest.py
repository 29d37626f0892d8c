import sys

import pytest


@pytest.fixture(autouse=True)
def marked_parts_run(request):
    """A test that is marked as the check of a part must run that part."""
    marked = {name for mark in request.node.iter_markers("checks_parts") for name in mark.args}
    if not marked:
        yield
        return
    called, before = set(), sys.getprofile()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("reinforge."):
            called.add(frame.f_code.co_qualname)

    sys.setprofile(note)
    yield
    sys.setprofile(before)
    assert marked <= called
