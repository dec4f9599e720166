"""The pages in a real browser: on a phone, and the graph's picture by touch, mouse and trackpad."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
from helpers import CASES, train

from latent_space.serve.report import picture
from oomkit.cli import main
from oomkit.report import render

playwright = pytest.importorskip("playwright.sync_api", reason="pip install -e .[browser]")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")]

HOSTILE = "</script><img src=x onerror=alert(1)>"
LONG = "a name that is far too long for one line " * 4
NAMES = ["bob", "Bobby", "BOB", "Bob", HOSTILE, *(f"n{number}" for number in range(5, 24)), LONG]
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])


class Graph:
    """A page with 25 nodes on a grid, of which n12 is the middle one."""

    def __init__(self, browser, folder, **device):
        across, down = np.meshgrid(np.arange(5.0) * 4, np.arange(5.0) * 3)
        edges = np.stack([np.arange(24), np.arange(1, 25)])
        drawing = picture(pa.array(NAMES), np.stack([across.ravel(), down.ravel()], axis=1), edges)
        blank = dict.fromkeys(("tone", "cure", "account", "scores", "draw_results", "history"))
        long_page = drawing + '<div style="height: 3000px"></div>'
        (folder / "page.html").write_text(
            render("run.html", title="", lead=[], facts={}, results_html=long_page, **blank)
        )
        self.page = browser.new_context(**device).new_page()
        self.errors = []
        self.page.on("pageerror", self.errors.append)
        self.page.goto((folder / "page.html").as_uri())
        self.data = self.page.evaluate("JSON.parse(document.getElementById('graph-data').textContent)")

    @property
    def box(self):
        return self.page.locator("#graph").bounding_box()

    @property
    def status(self):
        return self.page.text_content("#graph-status")

    def place(self, name, zoom=1):
        """Where a node is, if the view is centred."""
        box, node = self.box, self.data["names"].index(name)
        scale = 0.94 * zoom * min(box["width"] / np.ptp(self.data["x"]), box["height"] / np.ptp(self.data["y"]))
        middle = np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])
        return middle + scale * np.array([self.data["x"][node], self.data["y"][node]])

    def is_at(self, name, place):
        """Whether pointing there names this node, after another has been named."""
        self.page.evaluate("document.getElementById('graph-status').textContent = ''")
        self.page.mouse.move(*place + 1)
        self.page.mouse.move(*place)
        return self.status.startswith(f"{name}:")

    def touch(self, *fingers):
        """Move fingers, each from one place to another."""
        session = self.page.context.new_cdp_session(self.page)
        for step, share in enumerate(np.linspace(0, 1, 11)):
            places = [start + share * (end - start) for start, end in fingers]
            points = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(places)]
            session.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": points}
            )
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


@pytest.fixture
def desk(browser, tmp_path):
    graph = Graph(browser, tmp_path, viewport={"width": 1000, "height": 1000})
    yield graph
    assert not graph.errors


def test_hovering_names_the_node_under_the_pointer_and_moves_nothing(desk):
    box = desk.box
    for name in (LONG, "n12", "bob", HOSTILE):
        assert desk.is_at(name, desk.place(name)) and desk.box == box
    assert desk.page.locator("img").count() == 0


def test_the_wheel_scrolls_the_page_and_a_trackpads_pinch_zooms_by_its_size(desk):
    desk.page.mouse.move(*desk.place("n12"))
    desk.page.keyboard.down("Control")
    for _ in range(20):
        desk.page.mouse.wheel(0, -2)
    assert desk.is_at("n13", desk.place("n13", zoom=np.exp(0.4)))
    for _ in range(30):
        desk.page.mouse.wheel(0, 120)
    desk.page.keyboard.up("Control")
    assert desk.is_at("bob", desk.place("bob")), "zooming out ends at the whole graph"
    desk.page.mouse.wheel(0, 200)
    desk.page.wait_for_function("scrollY > 100")


def test_the_mouse_zooms_by_button_and_drags(desk):
    desk.page.click("#graph-in")
    start, shift = desk.place("n12"), np.array([-90, 60])
    desk.page.mouse.move(*start)
    desk.page.mouse.down()
    desk.page.mouse.move(*start + shift, steps=4)
    desk.page.mouse.up()
    assert desk.is_at("n12", start + shift)
    desk.page.click("#graph-reset")
    assert desk.is_at("bob", desk.place("bob"))


@pytest.mark.parametrize(("typed", "found"), [("Bob", "Bob"), ("bob", "bob"), ("BOB", "BOB"), ("obb", "Bobby")])
def test_a_search_finds_the_name_as_it_was_typed_first(desk, typed, found):
    desk.page.fill("#graph-search", typed)
    assert desk.status.startswith(f"{found}:")
    seen = set()
    for _ in range(4):
        desk.page.press("#graph-search", "Enter")
        seen.add(desk.status.partition(":")[0])
    assert seen == {name for name in NAMES if typed.lower() in name.lower()}


def test_on_a_phone_a_tap_names_a_node_a_pinch_zooms_and_a_finger_moves_the_graph_or_the_page(browser, tmp_path):
    phone = Graph(browser, tmp_path, **PHONE)
    phone.page.touchscreen.tap(*phone.place("n7") + 5)
    assert phone.status.startswith("n7:")

    middle, apart = phone.place("n12"), np.array([30, 0])
    phone.touch((middle - apart, middle - 1.8 * apart), (middle + apart, middle + 1.8 * apart))
    phone.page.touchscreen.tap(*phone.place("n13", zoom=1.8))
    assert phone.status.startswith("n13:") and phone.page.evaluate("visualViewport.scale") == 1

    below = middle + np.array([0, 50])
    phone.touch((middle, below))
    phone.page.touchscreen.tap(*below)
    assert phone.status.startswith("n12:")

    phone.page.click("#graph-reset")
    phone.touch((below, middle - np.array([0, 80])))
    phone.page.wait_for_function("scrollY > 20")
    assert not phone.errors


@pytest.mark.parametrize("case", [*CASES, "crash", "check"])
def test_no_page_is_wider_than_a_phone(browser, tmp_path, case):
    folder = tmp_path / ("a_long_name_" * 8)
    if case == "check":
        folder.mkdir()
        (script := folder / "script.py").write_text(f"import torch\n{'x' * 200} = torch.zeros(2**29).cuda() + 1")
        assert (
            main(["check", "--gpu", "t4", "--budget", "2GiB", "--html", str(folder / "report.html"), str(script)]) == 3
        )
    elif case == "crash":
        train(folder, "case=latent_space", "bug=original", "memory.budget=1MiB", status=3, draw=True)
    else:
        train(folder, f"case={case}", "trainer.max_steps=3", draw=True)
    page = browser.new_context(**PHONE).new_page()
    page.goto((folder / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("document.images.length > 0 && [...document.images].every(image => image.naturalWidth)")
