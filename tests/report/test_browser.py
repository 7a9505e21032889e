"""The page in a real browser."""

import json
import os
import shutil

import pytest
from report_cases import NAMES, criss_cross, machine
from selenium import webdriver

import lpadp

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)
LOOK = """
document.querySelectorAll('details').forEach(each => each.open = true);
const all = selector => [...document.querySelectorAll(selector)];
return {
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    plots: all('svg').map(svg => [svg.clientWidth, svg.clientHeight, svg.getBBox().width]),
    drawn: all('svg text').map(text => text.textContent),
    cells: all('td').map(cell => cell.textContent),
    foreign: all('script, img, iframe, link, [onerror]').length,
};
"""

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def requests(browser):
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    sent = (each["params"] for each in events if each["method"] == "Network.requestWillBeSent")
    return {each["request"]["url"] for each in sent}


def test_pages_render_alone_fit_any_width_and_keep_names_as_text(browser, tmp_path):
    network = criss_cross([NAMES[1], NAMES[3], NAMES[4]], [NAMES[0], NAMES[6]])
    network.name = NAMES[0]
    table = machine(NAMES, [NAMES[3], NAMES[1]])
    for number, (model, method, plots) in enumerate([(network, "alp", 8), (table, "exact", 4)]):
        path, solution = tmp_path / f"{number}.html", lpadp.solve(model, method)
        lpadp.write_report(path, {NAMES[5]: solution, NAMES[6]: solution})
        requests(browser)
        browser.get(path.as_uri())
        assert browser.title == NAMES[0]
        for width, media in ((340, "screen"), (1280, "screen"), (700, "print")):
            browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})
            screen = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            seen = browser.execute_script(LOOK)
            assert (seen["overflow"], seen["foreign"]) == (0, 0)
            assert len(seen["plots"]) >= plots
            assert all(wide > 280 and high > 80 and ink > 200 for wide, high, ink in seen["plots"])
        assert {NAMES[1], NAMES[3], NAMES[4]} <= set(seen["drawn"])
        assert set(NAMES) - {NAMES[2]} <= set(seen["cells"])
        assert browser.get_log("browser") == []
        outside = {url for url in requests(browser) if not url.startswith(("data:", "chrome:"))}
        assert outside == {path.as_uri()}
