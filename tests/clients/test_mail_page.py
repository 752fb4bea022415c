"""The example in examples/mail, started as the manual says, in a real Chromium."""

import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx2
import pytest
from selenium.webdriver.common.by import By

from support.ports import free_port
from support.site import eventually, kill

APP = Path(__file__).parents[2] / "examples/mail/app.py"
SUBJECT = '<img src=x onerror="document.title=1"> Help'
WHERE_IT_IS = """
    const [user, subject] = arguments;
    const place = (one) => `${one.closest("article").querySelector("h3").textContent}/${one.closest("ul").className}`;
    return [...document.querySelectorAll(`#${user} .subject`)].filter((one) => one.textContent === subject).map(place);
"""


@pytest.fixture
def app():
    port = free_port()
    process = subprocess.Popen([sys.executable, APP, str(port)], stdout=subprocess.PIPE, start_new_session=True)
    (watchdog := threading.Timer(300, kill, [process])).start()
    process.url = f"http://127.0.0.1:{port}"

    def is_up():
        try:
            assert httpx2.get(f"{process.url}/sync/_gapless/health", trust_env=False).status_code == 200
        except httpx2.TransportError as error:
            raise AssertionError from error

    with process:
        try:
            eventually(is_up, 90)
            yield process
        finally:
            watchdog.cancel()
            kill(process)


def test_messages_arrive_move_and_vanish_live_for_those_who_share_the_mailbox(app, chromium):
    def find(user, selector):
        return chromium.find_element(By.CSS_SELECTOR, f"#{user} {selector}")

    def press(user, button):
        path = f"//*[@id='{user}']//li[.//*[contains(text(), '> Help')]]/button[text()='{button}']"
        chromium.find_element(By.XPATH, path).click()

    def is_in(subject=SUBJECT, **places):
        def check():
            assert {user: "".join(chromium.execute_script(WHERE_IT_IS, user, subject)) for user in places} == places

        eventually(check)

    chromium.get(app.url)
    is_in("Lunch on Friday?", Ada="Ada/inbox", Ben="")
    is_in("Where is my parcel?", Ada="Support/inbox", Ben="Support/inbox")
    find("Ben", "[name=subject]").send_keys(SUBJECT + "\n")
    is_in(Ada="Support/inbox", Ben="Support/inbox")
    press("Ada", "Archive")
    is_in(Ada="Support/archive", Ben="Support/archive")

    find("Ada", ".share:not([hidden])").click()
    is_in(Ada="Support/archive", Ben="")
    assert "Support" not in find("Ben", ".mailboxes").text
    press("Ada", "To inbox")
    is_in(Ada="Support/inbox", Ben="")
    find("Ada", ".share:not([hidden])").click()
    is_in(Ada="Support/inbox", Ben="Support/inbox")

    find("Ben", ".online").click()
    press("Ada", "Delete")
    is_in(Ada="", Ben="Support/inbox")
    find("Ben", ".online").click()
    is_in(Ada="", Ben="")

    def is_live():
        assert find("Ben", ".status").text == "Live"

    find("Ben", ".online").click()
    find("Ben", ".online").click()
    eventually(is_live)  # though there may be no news
    assert chromium.get_log("browser") == []

    app.send_signal(signal.SIGINT)  # with both long polls open
    assert app.wait(30) == 0


def subjects(chromium):
    return chromium.execute_script("return [...document.querySelectorAll('#Ada .subject')].map(s => s.textContent)")


def shows(chromium, subject, times=1):
    def check():
        assert subjects(chromium).count(subject) == times

    eventually(check, 30)  # less than a long poll lasts


def test_a_double_click_acts_once(app, chromium):
    def click(button, count):
        x, y = button.rect["x"] + 5, button.rect["y"] + 5
        for kind in ("mousePressed", "mouseReleased"):
            event = {"type": kind, "x": x, "y": y, "button": "left", "clickCount": count}
            chromium.execute_cdp_cmd("Input.dispatchMouseEvent", event)

    def send(subject, times):
        script = "const form = document.forms[0]; form.id.value = 1; form.subject.value = arguments[0];"
        chromium.execute_script(script + "form.requestSubmit();" * times, subject)
        shows(chromium, subject)

    chromium.get(app.url)
    shows(chromium, "Lunch on Friday?")
    send("First", times=2)
    click(chromium.find_element(By.CSS_SELECTOR, "#Ada .delete"), 1)
    shows(chromium, "First", times=0)
    click(chromium.find_element(By.CSS_SELECTOR, "#Ada .delete"), 2)
    send("Last", times=1)

    assert subjects(chromium)[:2] == ["Last", "Lunch on Friday?"]


def test_many_tabs_all_act_and_stay_live_also_when_the_first_closes(app, chromium):
    with httpx2.Client(base_url=app.url, trust_env=False) as http:  # with a full inbox, no mail comes to end the polls
        login = {"Authorization": f"Bearer {http.post('/login/Ada').text}"}
        for _ in range(5):
            http.post("/actions/send", json={"id": 3, "subject": "Hello"}, headers=login).raise_for_status()
    spare, tabs = chromium.current_window_handle, []
    for _ in range(4):
        chromium.switch_to.new_window("window")
        chromium.get(app.url)
        shows(chromium, "Lunch on Friday?")
        tabs.append(chromium.current_window_handle)

    while tabs:
        subject = f"To {len(tabs)} tabs"
        chromium.switch_to.window(tabs[-1])
        chromium.find_element(By.CSS_SELECTOR, "#Ben [name=subject]").send_keys(subject + "\n")
        for tab in reversed(tabs):
            chromium.switch_to.window(tab)
            shows(chromium, subject)
        chromium.close()
        tabs.pop(0)
    chromium.switch_to.window(spare)


def test_a_port_that_is_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:  # as Granian listens
        command = [sys.executable, APP, str(other.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "Choose another" in done.stderr
