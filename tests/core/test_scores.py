from reinforge.core import credentials
from reinforge.core.scores import Score


def test_a_detail_hides_a_key_that_was_set_after_earlier_scores(monkeypatch):
    detail = "the server refused 0f8e7d6c5b4a"
    assert Score(None, detail=detail).detail == detail
    monkeypatch.setenv("GRADER_API_KEY", "0f8e7d6c5b4a")
    assert Score(None, detail=detail).detail == "the server refused ***"


def test_a_detail_of_short_words_is_masked_without_reading_the_environment(monkeypatch):
    monkeypatch.delattr(credentials, "os")
    assert Score(0, detail="wrong result at ?key=abc").detail == "wrong result at ?key=***"
