import html
import json
import re

import numpy as np
import pytest

import relayq
from support.comparing import chain, in_browser, rows

NAMES = [
    "<script>document.title = 1</script>",
    '"><img src=x>&amp;',
    "größe\x1b[2J\ud800",
    "w" * 300,
]
# The report has no script, so a page around it asks the browser how it was laid out.
LAYOUT = """<script>
const boxes = (query) => [...document.querySelectorAll(query)].map(
  (x) => x.getBoundingClientRect().toJSON());
const facts = {
  names: [...document.querySelectorAll("table")[1].querySelectorAll("td.name")].map(
    (x) => x.firstChild.data),
  elements: document.querySelectorAll(".relayq img, .relayq script").length,
  overflow: document.documentElement.scrollWidth > window.innerWidth,
  plot: boxes("svg.depth"), own: boxes("circle.own"), bars: boxes(".bars"), ranges: boxes(".range"),
};
document.body.textContent = "FACTS" + JSON.stringify(facts) + "FACTS";
</script>"""


@pytest.fixture(scope="module")
def report():
    mod = chain(names=NAMES)
    qmod = relayq.quantize(mod, None, rows(), calibrate_mode="max", skip=NAMES[3])
    return relayq.compare(mod, None, qmod, 2 * rows())


def test_the_table_has_every_layer_and_nothing_that_steers_a_terminal(report):
    text = str(report)
    assert "\x1b" not in text
    verdict, _, layers, reasons = text.split("\n\n")
    assert "75.00% int8 (3 layers), 25.00% float32 (1 layer)" in verdict
    for row, line in zip(report.layers, layers.splitlines()[1:], strict=True):
        *_, so_far, mark = line.split()
        assert so_far == f"{row.accumulated_sqnr_db:.1f}"
        assert row.precision in line
        assert f"{mark} {row.reason}" in reasons
        assert text.count(row.reason) == report._repr_html_().count(html.escape(row.reason)) == 1


def test_the_verdict_comes_first_and_counts_int16_as_integer():
    mod = chain()
    qmod = relayq.quantize(mod, None, rows(), nbit_input=16)
    report = relayq.compare(mod, None, qmod, np.concatenate([rows(), 9 * rows()[:1]]))
    ((name, estimate),) = relayq.accuracy(qmod).items()
    for text in str(report), report._repr_html_().partition("<h2>")[0]:
        assert f"{name}: an estimated {estimate:.1f} dB" in text
        assert "100% int16 (4 layers)" in text
        assert "Largest errors of their own" in text
        assert "far beyond the calibrated range: 1." in text
    assert str(report).startswith(name)
    assert "own float" not in report._repr_html_()
    assert str(relayq.layers(qmod)).count(report.layers[0].reason) == 1


def test_the_page_is_self_contained_and_holds_the_notebook_view(report, tmp_path):
    report.to_html(tmp_path / "report.html")
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert report._repr_html_() in page
    tags = " ".join(re.findall(r"<[^>]*>", page))
    assert not re.search(r"<script|<img|<link|src=|href=", tags)
    assert not re.search(r"url\(|@import", page)
    with pytest.raises(relayq.Error, match="missing"):
        report.to_html(tmp_path / "missing" / "report.html")


def test_a_model_with_no_layers_has_a_report(tmp_path):
    mod = relayq.IRModule.from_expr(relayq.nn.relu(relayq.var("x", shape=(1, 16))))
    report = relayq.compare(mod, None, relayq.quantize(mod, None, rows()), rows())
    assert "exact" in str(report)
    assert "exact" in report._repr_html_()


def test_a_browser_draws_the_figures_and_shows_names_as_text(report, tmp_path):
    path = tmp_path / "report.html"
    report.to_html(path)
    page = re.sub(r'<meta http-equiv="Content-Security[^>]*>', "", path.read_text("utf-8"), count=1)
    path.write_text(page.replace("</body>", f"{LAYOUT}</body>"), "utf-8")
    facts = json.loads(html.unescape(in_browser(path, tmp_path).split("FACTS")[1]))

    assert facts["names"] == [*NAMES[:2], "größe\\x1b[2J\\ud800", NAMES[3]]
    assert (facts["elements"], facts["overflow"]) == (0, False)
    [plot], dots = facts["plot"], facts["own"]
    assert all(plot["top"] <= dot["top"] < dot["bottom"] <= plot["bottom"] for dot in dots)
    assert [dot["x"] for dot in dots] == sorted({dot["x"] for dot in dots})
    by_height = sorted(range(4), key=lambda index: -dots[index]["y"])
    assert by_height == sorted(range(4), key=lambda index: report.layers[index].own_sqnr_db)
    # The data is twice as wide as what calibration saw, and the last layer has no range.
    assert (len(facts["bars"]), len(facts["ranges"])) == (4, 3)
    assert facts["ranges"][0]["width"] / facts["bars"][0]["width"] == pytest.approx(0.5, abs=0.02)
