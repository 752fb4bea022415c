"""The console, in a real Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from starlette.applications import Starlette
from starlette.routing import Mount

from gapless.status import history
from support.hosted import Host
from support.site import eventually

MARKUP = '<img src=x onerror="document.title=1"></td>' + "W" * 80


@pytest.fixture(scope="module")
def chromium(require):
    hint = "Chromium is not installed (on Debian, apt-get install chromium chromium-driver)"
    options = webdriver.ChromeOptions()
    options.binary_location = require(shutil.which("chromium"), hint)
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # it refuses to start as root otherwise
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(require(shutil.which("chromedriver"), hint))) as driver:
        yield driver


class Page:
    def __init__(self, driver):
        self.driver, self.script = driver, driver.execute_script

    def open(self, root, key):
        self.driver.get_log("browser")
        self.driver.get(f"{root}/_gapless/console")
        self.type_key(key)

    def type_key(self, key):
        self.driver.find_element(By.ID, "key").send_keys(key + "\n")

    def text(self):
        return self.script("return document.body.innerText")

    def shows(self, words):
        def check():
            assert words in self.text()

        eventually(check)

    def rows(self, table):
        return self.script(
            f"return [...document.querySelectorAll('#{table} tbody tr')].map(r => [...r.cells].map(c => c.innerText))"
        )

    def emulate(self, width, scheme):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


@pytest.fixture
def page(chromium):
    made = Page(chromium)
    made.emulate(1200, "light")
    yield made
    chromium.get("about:blank")


def test_console_asks_for_a_raw_key_and_keeps_it_out_of_urls(page, sqlite_shop):
    page.open(sqlite_shop.url, sqlite_shop.acme)
    page.shows("This needs a raw key")
    page.type_key(sqlite_shop.raw)
    page.shows("Capture is healthy")
    page.driver.refresh()
    page.shows("Capture is healthy")

    fetched = page.script("return performance.getEntries().map(e => e.name).filter(name => name.includes('/'))")
    assert set(fetched) == {f"{sqlite_shop.url}/_gapless/console", f"{sqlite_shop.url}/_gapless/status"}

    page.driver.find_element(By.ID, "forget").click()
    page.driver.refresh()
    page.shows("Raw API key")
    assert "orders" not in page.text()


def test_console_refreshes_itself_and_says_when_it_cannot(page, sqlite_shop):
    shop = sqlite_shop
    shop.read("/orders", shop.acme, updated_after=0)
    page.open(shop.url, shop.raw)
    page.shows("Capture is healthy")
    assert page.rows("tables")[0][:4] == ["orders", "ok", "3", "3"]

    shop.source.execute("DELETE FROM orders WHERE id = 2")
    shop.read("/orders/1", shop.raw)
    for step in ({"days": 35.5}, {"seconds": 10}, {"seconds": 10}):
        shop.travel(**step)
        history.sample_if_due(shop.sequencer.site.store, shop.config)
    shop.source.execute("DROP TABLE orders")

    page.shows("1 problem, with 1 warning")
    assert "The source has no table 'orders'" in page.text()
    assert page.rows("keys")[0] == ["acme\ncustomer=acme", "active", "35d ago", "35d", "in 4d\norders", "0 of 100"]
    assert page.script("return [...document.querySelectorAll('svg .line')].map(l => l.getBBox().width > 0)") == [1, 1]
    assert page.driver.get_log("browser") == []

    shop.close()
    page.shows("Cannot refresh")


def test_names_are_text_and_fit_a_phone_in_light_and_dark(page, sqlite_shop):
    sqlite_shop.serve(f"[tables.'{MARKUP.replace('/', '')}']")
    sqlite_shop.key(MARKUP, owners={"customer": MARKUP})
    page.open(sqlite_shop.url, sqlite_shop.raw)
    page.shows("with 1 warning")

    assert page.rows("tables")[0][0] == MARKUP.replace("/", "")
    assert page.rows("keys")[0][0] == f"{MARKUP}\ncustomer={MARKUP}"
    assert page.script("return [document.images.length, document.title]") == [0, "Gapless"]
    for scheme, dark in (("light", False), ("dark", True)):
        page.emulate(360, scheme)
        assert page.script("return document.documentElement.scrollWidth") == 360
        red = page.script("return +getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (red < 128) == dark


def test_console_works_under_a_prefix(page, sqlite_shop):
    host = Host(Starlette(routes=[Mount("/feeds", sqlite_shop.app)]))
    try:
        host.wait_for("/feeds/_gapless/health")
        page.open(f"{host.url}/feeds", sqlite_shop.raw)
        page.shows("Capture is healthy")
        assert page.rows("tables")[0][0] == "orders"
    finally:
        host.close()
