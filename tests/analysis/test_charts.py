import math
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from reinforge.analysis.charts import Interval, Series, interval_chart, line_chart
from reinforge.analysis.report.curves import curve

LABELS = {"title": "t", "x_label": "across", "y_label": "up"}


def elements(svg, tag):
    return list(ElementTree.fromstring(svg).iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def test_points_and_their_read_outs_lie_at_the_ticks_of_their_values():
    svg = line_chart([Series("", [0, 100], [2, 7], style="points")], **LABELS)
    texts = {text.text: text for text in elements(svg, "text")}
    assert {"t", "across", "up"} <= texts.keys()
    readings = [one.split(",") for one in elements(svg, "g")[-1].get("data-readings").split()]
    for point, (pixel, x, y) in zip(elements(svg, "use"), readings, strict=True):
        assert float(point.get("x")) == pytest.approx(float(texts[x].get("x")))
        assert float(point.get("x")) == pytest.approx(float(pixel), abs=0.1)
        assert float(point.get("y")) == pytest.approx(float(texts[y].get("y")) - 4, abs=1)
    assert [reading[1:] for reading in readings] == [["0", "2"], ["100", "7"]]


@pytest.mark.parametrize(
    ("x", "labels"),
    [
        ([1, 3], "1 2 3"),
        ([0, 10_000], "0 2k 4k 6k 8k 10k"),
        ([1000.1, 1000.3], "1.0001k 1.00015k 1.0002k 1.00025k 1.0003k"),
        ([2, 2 + 1e-9], "1.9 1.95 2 2.05 2.1"),
        ([0, 4e-6], "0 1e-6 2e-6 3e-6 4e-6"),
    ],
)
def test_ticks_are_round_and_distinct(x, labels):
    texts = [text.text for text in elements(line_chart([Series("", x, x)], **LABELS), "text")]
    assert texts[: texts.index("across")] == labels.split()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [[], [0], [5, 5], [None, math.nan], [math.inf, 1], [-1e30, 1e30]])
@pytest.mark.parametrize("from_zero", [False, True])
def test_awkward_values_still_give_a_chart(y, from_zero):
    svg = line_chart([Series("a", range(len(y)), y, y, y)], from_zero=from_zero, **LABELS)
    assert elements(svg, "text") and "nan" not in svg and "inf" not in svg


def test_a_chart_takes_the_pages_colour_and_ignores_the_users_matplotlib_settings():
    svg = line_chart([Series("a", [1, 2], [1, 2])], **LABELS)
    assert all("fill: currentColor" in text.get("style") for text in elements(svg, "text"))
    assert not elements(svg, "style") and "#ffffff" not in svg
    with matplotlib.rc_context({"text.usetex": True, "lines.linestyle": ":"}):
        assert line_chart([Series("a", [1, 2], [1, 2])], **LABELS) == svg
        assert matplotlib.rcParams["text.usetex"]


def test_matplotlib_is_imported_only_to_draw():
    program = "import sys, reinforge.cli.main, reinforge.api.report; reinforge.compare\n"
    program += "print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ['"><script>&</script>', r"$\frac{$ and $x$", "_#010203", "奖励"])
def test_names_stay_text(name):
    lines = line_chart([Series(name + "\x00", [1], [1])], **LABELS)
    rows = interval_chart([Interval(name, 1, 0, 2, [0.5])], title=name, x_label=name)
    for svg in (lines, rows):
        assert not elements(svg, "script")
        assert any(text.text.startswith(name) for text in elements(svg, "text"))


@pytest.mark.parametrize("spike", [1, 4321, 100_000])
def test_a_long_curve_is_thinned_and_keeps_a_single_spike(spike):
    series = curve([{"step": s, "x": float(s == spike)} for s in range(1, 100_001)], "x")
    assert len(series.x) <= 201 and (series.x[0], series.x[-1]) == (1, 100_000)
    assert max(series.high) == 1
