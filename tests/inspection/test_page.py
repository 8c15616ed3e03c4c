"""The page, used in headless Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest
from inspected_models import ESCAPED, HOSTILE, hostile, layers, node
from onnx_helpers import graph_of, info, model_of, noise

from plait.debug import inspect, profile

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed (Debian: apt install chromium)")

WATCHER = "<script>const errors = []; addEventListener('error', (event) => errors.push(event.message));</script>"
USER = """<script>
const find = (selector, text) => [...document.querySelectorAll(selector)].find((e) => !text || e.textContent === text);
const column = (n) => [...document.querySelectorAll("#rows .row")].map((row) => row.children[n].textContent);
const type = (text) => { find("#search").value = text; find("#search").dispatchEvent(new Event("input")); };
const fire = (kind, name, x, y, more) => {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  const place = { clientX: left + width / 2 + x, clientY: top + height / 2 + y, bubbles: true, buttons: 1 };
  canvas.dispatchEvent(new kind(name, { ...place, ...more }));
};
const colourAt = (node) => {
  drawGraph();
  const [x, y] = [(node.x - boxWidth / 2 + 5 - view.x) * view.scale, (node.y - view.y) * view.scale];
  return [...canvas.getContext("2d").getImageData(canvas.width / 2 + x, canvas.height / 2 + y, 1, 1).data].slice(0, 3);
};
const seen = {};
try { %s } catch (error) { errors.push(String(error)); }
document.body.appendChild(document.createElement("output")).textContent = JSON.stringify({ seen, errors });
</script></body>"""


@pytest.fixture
def browse(tmp_path):
    """Opens a page, runs a script in it, and returns what that put in `seen`."""

    def run(page, script):
        path = tmp_path / "page.html"
        path.write_text(page.replace("<body>", "<body>" + WATCHER).replace("</body>", USER % script), "utf-8")
        quiet = ["--no-sandbox", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        options = ["--headless", *quiet, f"--user-data-dir={tmp_path}/user", "--window-size=1400,900", "--dump-dom"]
        done = subprocess.run([CHROMIUM, *options, path.as_uri()], capture_output=True, text=True, timeout=180)
        result = json.loads(html.unescape(re.findall(r"<output>(.*?)</output>", done.stdout, re.DOTALL)[-1]))
        assert result["errors"] == []
        return result["seen"]

    return run


def test_the_page_names_no_other_file():
    page = inspect(layers()).to_html()
    assert not re.search(r"\b(src|href)=|url\(|@import|https?:", page) and "default-src 'none'" in page


@needs_chromium
def test_a_user_searches_sorts_pans_zooms_and_chooses(browse):
    model = layers(12, 32)
    found = profile(model, {"x": noise(4, 32)}, threads=1, runs=2)
    seen = browse(
        inspect(model, sizes={"batch": 4}).to_html(found),
        """
        seen.slowest = [column(0)[0], find("#details h2").textContent];
        find("#rows .row").click();
        seen.colour = colourAt(state.chosen);
        find("#columns button", "Node").click(); seen.ascending = column(0).slice(0, 3);
        find("#columns button", "Node").click(); seen.descending = column(0)[0];
        type("TANH1"); seen.found = [find("#matches").textContent, column(0)];
        find("#search").dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
        seen.entered = find("#details h2").textContent;
        type("");
        find("#details button", "add11 (Add)").click(); seen.followed = find("#details h2").textContent;
        const target = nodes.find((node) => node.name === "dot11");
        const place = [(target.x - view.x) * view.scale, (target.y - view.y) * view.scale];
        fire(PointerEvent, "pointerdown", ...place); fire(PointerEvent, "pointerup", ...place);
        seen.clicked = find("#details h2").textContent;
        const before = { ...view };
        fire(PointerEvent, "pointerdown", 0, 0); fire(PointerEvent, "pointermove", 0, 50);
        fire(PointerEvent, "pointerup", 0, 50);
        seen.panned = Math.round((view.y - before.y) * view.scale);
        fire(WheelEvent, "wheel", 0, 0, { deltaY: -200 }); seen.zoomed = view.scale > before.scale;
        find("#fit").click(); seen.fits = world.height * view.scale < canvas.clientHeight;
        find("nav button", "Kernels").click(); find("#rows .row").click();
        seen.kernel = [column(0).length, state.marked.size];
        find("nav button", "Model").click(); seen.facts = find("#facts").innerText;
        """,
    )
    name = found.nodes[0].name
    assert "float32[4, 32]" in seen.pop("facts")
    assert seen == {
        "slowest": [name, f"{name} (MatMul)"],
        "colour": [158, 27, 50],
        "ascending": ["add0", "add1", "add2"],
        "descending": "tanh11",
        "found": ["3 found", ["tanh11", "tanh10", "tanh1"]],
        "entered": "tanh11 (Tanh)",
        "followed": "add11 (Add)",
        "clicked": "dot11 (MatMul)",
        "panned": -50,
        "zoomed": True,
        "fits": True,
        "kernel": [12, 3],
    }


@needs_chromium
def test_names_stay_text(browse):
    found = profile(hostile(), {HOSTILE: noise(2, 3)}, threads=1, runs=1)
    seen = browse(
        inspect(hostile()).to_html(found, title=HOSTILE),
        """
        type("onerror"); find("#columns button", "Operator").click(); find("#columns button", "Operator").click();
        find("#rows .row").click(); drawGraph();
        seen.texts = [column(0)[0], find("#details h2").textContent, find("h1").firstChild.textContent];
        find("nav button", "Kernels").click(); find("#rows .row").click();
        seen.harm = [document.images.length, "hit" in window];
        """,
    )
    assert seen == {"texts": [ESCAPED, f"{ESCAPED} (Relu)", ESCAPED], "harm": [0, False]}


@pytest.mark.slow
@needs_chromium
def test_six_thousand_nodes(browse):
    """Residual blocks, each of which also reads the input, as the layers of a transformer read a mask."""
    nodes, last = [], "x"
    for i in range(1500):
        nodes += [node("Neg", [last], f"a{i}"), node("Mul", [last, "x"], f"b{i}")]
        nodes += [node("Sub", [f"a{i}:0", f"b{i}:0"], f"c{i}"), node("Add", [f"c{i}:0", last], f"d{i}")]
        last = f"d{i}:0"
    seen = browse(
        inspect(model_of(graph_of(nodes, [info("x", [4])], [last]))).to_html(),
        """
        seen.places = new Set(nodes.map((node) => `${node.x} ${node.y}`)).size;
        seen.isSquat = world.width < 3 * world.height && world.height < 3 * world.width;
        find("#fit").click(); drawGraph();
        find("#scroller").scrollTop = 1e6; showRows(); seen.last = column(0).at(-1);
        type("c1234"); find("#rows .row").click(); seen.chosen = [state.chosen.name, colourAt(state.chosen)];
        type(""); seen.isLight = document.querySelectorAll("*").length < 1000;
        """,
    )
    assert seen == {
        "places": 6002,
        "isSquat": True,
        "last": "d1499",
        "chosen": ["c1234", [158, 27, 50]],
        "isLight": True,
    }
