"""The console, in a real Chromium."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from starlette.applications import Starlette
from starlette.routing import Mount

import gapless
from gapless.status import history
from support.hosted import Host
from support.site import eventually

MARKUP = '<img src=x onerror="document.title=1"></td>' + "W" * 80
OVERLAPPING_LABELS = """
    const labels = [...document.querySelectorAll('svg text')], box = (label) => label.getBoundingClientRect();
    const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return labels.filter(a => labels.some(b => a !== b && overlap(box(a), box(b)))).map(label => label.textContent);
"""
IS_IN_SIGHT = """
    const thing = arguments[0] ?? document.activeElement, { left, top, bottom } = thing.getBoundingClientRect();
    const isOnTop = (y) => thing.contains(document.elementFromPoint(left + 8, y));
    return thing !== document.body && isOnTop(top + 3) && isOnTop(bottom - 3);
"""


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

    def names(self, table):
        return [cells[0].split("\n")[0] for cells in self.rows(table)]

    def lists(self, table, names):
        def check():
            assert self.names(table) == names

        eventually(check)

    def click(self, section, label):
        self.driver.find_element(By.XPATH, f"//*[@id='{section}']//button[text()='{label}']").click()

    def press(self, key, *, shift=False):
        actions = ActionChains(self.driver)
        (actions.key_down(Keys.SHIFT).send_keys(key).key_up(Keys.SHIFT) if shift else actions.send_keys(key)).perform()

    def refresh_now(self):
        self.driver.execute_async_script("refresh().then(arguments[0])")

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
    assert "acme" not in page.driver.page_source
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
        history.sample_if_due(shop.site.store, shop.config)
    shop.source.execute("DROP TABLE orders")

    page.shows("1 problem, with 1 warning")
    assert "The source has no table 'orders'" in page.text()
    assert page.rows("keys")[0] == [
        "acme\ncustomer=acme",
        "active",
        "35d ago",
        "35d\norders",
        "in 4d\norders",
        "0 of 100",
        "\u2013",
    ]
    assert page.script("return [...document.querySelectorAll('svg .line')].map(l => l.getBBox().width > 0)") == [1, 1]
    assert page.driver.get_log("browser") == []

    shop.close()
    page.refresh_now()
    page.shows("Nothing is known since")
    assert " ago" not in page.text() and page.driver.title == "Gapless: state unknown"


def test_a_key_that_is_refused_is_told_why_and_the_hint_makes_one_that_works(page, sqlite_shop):
    shop = sqlite_shop
    shop.key("console", raw=True)
    page.open(shop.url, shop.key(raw=True, expires=1))
    page.shows("This API key has expired. Enter another key.")
    page.type_key("gl_nonsense")
    page.shows("This API key is not known.")

    _, _, _, name, _, kind = page.driver.find_element(By.ID, "how-to").text.split()
    page.type_key(gapless.Keys(shop.file).create(name, type=kind, rate_limit=1))
    page.shows("orders")
    page.refresh_now()
    page.shows("This key has used up its requests until")
    assert "healthy" not in page.text()


def test_the_customer_who_is_furthest_behind_is_named_and_opens_to_each_tables_lag(page, sqlite_shop):
    shop = sqlite_shop
    shop.source.execute("CREATE TABLE a (id int PRIMARY KEY)", "CREATE TABLE b (id int PRIMARY KEY)")
    shop.serve("[tables.a.watermark]\n[tables.b.watermark]")
    slow, quick = shop.key("slow", scopes=["*:read"]), shop.key("quick", scopes=["*:read"])
    for path in ("/a", "/b"):
        shop.read(path, slow, updated_after=0)
    shop.travel(seconds=2)
    shop.source.execute("INSERT INTO b VALUES (1)")
    shop.travel(seconds=600)
    shop.read("/b", quick, updated_after=0)

    page.open(shop.url, shop.raw)
    page.shows("Furthest behind: slow, by 10m in b.")
    page.click("behind", "slow")
    page.lists("checkpoints", ["b", "a"])
    assert [cells[2] for cells in page.rows("checkpoints")] == ["10m", "0"]


def test_many_keys_are_searched_sorted_and_paged_and_a_refresh_moves_nothing(page, sqlite_shop):
    shop, names = sqlite_shop, [f"k{n:02}" for n in range(60)]
    secrets = {name: shop.key(name, owners={"customer": f"c{name[-1]}"}) for name in names}
    page.open(shop.url, shop.raw)
    page.lists("keys", ["acme", *names[:24]])
    page.click("keys", "Next")
    page.lists("keys", names[24:49])
    page.script("document.querySelector('#keys tbody tr:last-child').scrollIntoView(false); scrollBy(0, 999)")
    assert page.script("return document.querySelector('#keys th').getBoundingClientRect().top") == 0

    page.driver.find_element(By.CSS_SELECTOR, "#keys input").send_keys("CUSTOMER=c7")
    page.lists("keys", names[7::10])
    page.click("keys", "Key")
    page.click("keys", "Key")
    page.lists("keys", names[7::10][::-1])
    page.click("keys", "Rate used")
    page.lists("keys", names[7::10])

    page.script("getSelection().selectAllChildren(document.querySelectorAll('#keys .key')[2])")
    shop.get("/orders", secrets["k27"])
    page.refresh_now()
    assert page.names("keys") == names[7::10] and page.rows("keys")[2][5] == "1"
    assert page.script("return getSelection().toString()") == "k27"
    page.click("keys", "Sort again")
    page.lists("keys", ["k27", "k07", "k17", "k37", "k47", "k57"])


def test_an_exact_owner_comes_before_those_that_only_start_so(page, sqlite_shop):
    for name, customer in (("a", "142"), ("b", "14"), ("c", "1400")):
        sqlite_shop.key(name, owners={"customer": customer})
    page.open(sqlite_shop.url, sqlite_shop.raw)
    page.shows("Capture is healthy")

    page.driver.find_element(By.CSS_SELECTOR, "#keys input").send_keys("customer=14")

    page.lists("keys", ["b", "a", "c"])


def test_one_slow_answer_does_not_put_off_the_next(page, sqlite_shop):
    page.open(sqlite_shop.url, sqlite_shop.raw)
    page.shows("Capture is healthy")

    pause = page.driver.execute_async_script("""
        const [done] = arguments, now = Date.now, answered = refresh();
        Date.now = () => now() + 13_000;
        answered.then(() => done(refreshAt - Date.now()));
    """)

    assert pause < 5000


@pytest.mark.parametrize("width", [360, 1200])
def test_every_notice_an_outage_and_the_focus_stay_in_sight(page, sqlite_shop, width):
    shop, names = sqlite_shop, [f"k{n:02}" for n in range(55)]
    for name in names:
        secret = shop.key(name, owners={"customer": "acme"}, rate_limit=1)
        for _ in range(2 if name < "k08" else 0):
            shop.get("/orders", secret)
    page.emulate(width, "light")
    page.open(shop.url, shop.raw)
    page.shows("with 8 warnings")
    assert page.script("const list = byId('notices'); return list.scrollHeight <= list.clientHeight")

    page.script("document.querySelector('#keys .next').focus()")
    for shown in ("26\u201350 of", "51\u201357 of"):
        page.press(Keys.ENTER)
        page.shows(shown)
        assert page.script(IS_IN_SIGHT) and page.driver.switch_to.active_element.text == "Next"
    page.press(Keys.TAB, shift=True)
    page.press(Keys.ENTER)
    page.shows("26\u201350 of")
    assert page.script(IS_IN_SIGHT) and page.driver.switch_to.active_element.text == "Previous"

    for is_down in (False, True):
        if is_down:
            page.script("document.querySelector('#keys .previous').focus()")
            shop.close()
            page.refresh_now()
            assert page.script(IS_IN_SIGHT, page.driver.find_element(By.CSS_SELECTOR, "#outage h2"))
        for _ in range(25):
            page.press(Keys.TAB, shift=True)
            assert page.script(IS_IN_SIGHT), page.driver.switch_to.active_element.text


def test_names_are_text_and_fit_a_phone_in_light_and_dark(page, sqlite_shop):
    sqlite_shop.serve(f"[tables.'{MARKUP.replace('/', '')}']")
    sqlite_shop.key(MARKUP, owners={"customer": MARKUP})
    for _ in range(3):
        sqlite_shop.travel(seconds=10)
        history.sample_if_due(sqlite_shop.site.store, sqlite_shop.config)
    page.open(sqlite_shop.url, sqlite_shop.raw)
    page.shows("with 1 warning")

    assert page.rows("tables")[0][0] == MARKUP.replace("/", "")
    assert page.rows("keys")[0][0] == f"{MARKUP}\ncustomer={MARKUP}"
    assert page.script("return [document.images.length, document.title]") == [0, "Gapless"]
    for scheme, dark in (("light", False), ("dark", True)):
        page.emulate(320, scheme)
        assert page.script("return document.documentElement.scrollWidth") == 320
        assert page.script(OVERLAPPING_LABELS) == []
        red = page.script("return +getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (red < 128) == dark


def test_console_works_under_a_prefix_and_with_a_trailing_slash(page, sqlite_shop):
    host = Host(Starlette(routes=[Mount("/feeds", sqlite_shop.app)]))
    try:
        host.wait_for("/feeds/_gapless/health")
        page.driver.get(f"{host.url}/feeds/_gapless/console/")
        page.type_key(sqlite_shop.raw)
        page.shows("Capture is healthy")
        assert page.rows("tables")[0][0] == "orders"
    finally:
        host.close()
