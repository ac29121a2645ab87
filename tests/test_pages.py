"""Both reports in a real browser."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import gridgnn
from tests.grids import ring

HOSTILE = "<img src=x onerror=alert(1)>$\\frac{$"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.mark.parametrize("command", ["evaluate", "screen"])
def test_the_page_works_offline_on_every_width_and_names_stay_text(browser, command, tmp_path):
    net = ring()
    net.name = net.bus["name"] = net.line["name"] = HOSTILE
    if command == "evaluate":
        gridgnn.evaluate(["general"], net, "out", samples=100)
    else:
        gridgnn.screen(
            net, out="out", outages="n-2", max_loading_percent=30, profiles=pd.Series([1, 0.5], [HOSTILE, "b"])
        )
    for figure in (tmp_path / "out/figures").iterdir():
        assert not any(element.tag.endswith(("img", "script")) for element in ElementTree.parse(figure).iter())
    alone = shutil.copy(tmp_path / "out/report.html", tmp_path / "alone.html")
    page, events = browser.new_page(), []
    for name in ("request", "dialog", "pageerror", "console"):
        page.on(name, lambda event, name=name: events.append((name, getattr(event, "url", event))))
    page.goto(alone.as_uri())
    assert [event for event in events if not str(event[1]).startswith("data:")] == [("request", alone.as_uri())]
    assert HOSTILE in page.inner_text("h1") and page.locator("td", has_text=HOSTILE).count() > 0
    assert page.locator("img").count() == page.locator("figure").count() >= 2
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("table").first.bounding_box()["y"] < 600
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 718, "height": 1000})  # A4 within its margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 718


def test_a_years_first_screen_answers_and_its_tables_sort_and_filter(browser, tmp_path):
    year = pd.Series(np.linspace(0.6, 1.3, 40), pd.date_range("2031-01-01", periods=40, freq="D"))
    found = gridgnn.screen("case30", "out", profiles=year, max_loading_percent=80).reinforce
    overloads = found.query("violation == 'overload'")
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.goto((tmp_path / "out/report.html").as_uri())
    leading = overloads.iloc[0]
    assert f"{leading.element} in {leading.steps_in_violation} time steps" in page.inner_text("#verdict")
    table = page.locator(".sortable").first
    assert table.locator("tbody tr").nth(1).bounding_box()["y"] < 700
    assert {"heat_map", "loading_duration", "voltage_duration"} <= {
        own.get_attribute("id") for own in page.locator("figure").all()
    }
    assert not page.locator(".sortable td").filter(has_text=re.compile(r"^(0|0\.0+|nan|None)$")).count()

    def shown(column):
        return table.locator(f"tbody tr:visible td:nth-child({column})").all_inner_texts()

    column = table.locator("th").all_inner_texts().index("Worst (%)") + 1
    for ascending in (False, True):
        table.get_by_role("button", name="Worst (%)").click()
        assert shown(column) == [f"{value:.1f}" for value in overloads.worst_value.sort_values(ascending=ascending)]
    table.get_by_role("button", name="Where").click()
    assert shown(1) == sorted(overloads.element, key=lambda label: int(label.split()[1]))
    table.get_by_role("searchbox").fill(f"LINE {leading.worst_value:.1f}")
    assert leading.element in shown(1) and len(shown(1)) < 3 < len(overloads)
