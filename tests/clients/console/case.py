"""A browser for each test, and the steps that an operator takes in it."""

import json
import os
import shutil
import subprocess
import unittest
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from ..appliance import ROCEWELL, TIMEOUT, Appliance, wait_for
from ..monitoring.load import make_network

SOURCE = Path(__file__).parents[3] / "control/src/api/console"
SCREENSHOTS = Path(ROCEWELL).parents[1] / "console"
AXE = Path(os.environ["AXE"]).read_text()
WIDTHS = {"wide": {"width": 1440, "height": 900}, "narrow": {"width": 390, "height": 844}}
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
# What reaches past the window, or is cut off within its box.
OVERFLOWING = """() => [...document.querySelectorAll('#console *, dialog, dialog *')]
    .filter(each => each.checkVisibility() && !each.closest('svg, .unseen, .skip, input, select, textarea'))
    .filter(each => each.getBoundingClientRect().right > document.documentElement.clientWidth + 1
        || (each.matches('.card, td, dd, pre, dialog') && each.scrollWidth > each.clientWidth + 1))
    .map(each => each.outerHTML.slice(0, 120))"""
VIOLATIONS = """async rules => (await axe.run(document.querySelector('dialog') ?? document,
    {runOnly: rules, resultTypes: ['violations']})).violations
    .flatMap(({id, nodes}) => nodes.slice(0, 3).map(node => `${id}: ${node.html} ${node.failureSummary}`))"""
WCAG_AA = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]

make_network()
expect.set_options(timeout=TIMEOUT * 500)
SCREENSHOTS.mkdir(exist_ok=True)


def call(appliance, method, route, body=None):
    """As somebody else with the token."""
    headers = {"Authorization": f"Bearer {appliance.token()}"}
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"{appliance.admin}/api/v1/{route}", data, headers, method=method)
    with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
        return json.loads(response.read() or "null")


def with_xfs(stack, config):
    """An appliance whose data directory can hold snapshots. It is not started."""
    appliance = Appliance(stack, "127.0.0.1", "data_dirs = ['data']\n" + config)
    image, data = appliance.directory / "xfs.img", appliance.directory / "data"
    data.mkdir()
    subprocess.run(["truncate", "--size", "2G", image], check=True)
    subprocess.run(["mkfs.xfs", "-q", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, data], check=True)
    stack.callback(subprocess.run, ["umount", "--lazy", data], check=True)
    return appliance


def from_disk(route):
    name = urlsplit(route.request.url).path.removeprefix("/console/")
    route.fulfill(path=SOURCE / name)


class Case(unittest.TestCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        chromium = cls.enterClassContext(sync_playwright()).chromium
        cls.browser = chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)

    def setUp(self):
        self.stack = self.enterContext(ExitStack())
        self.context = self.browser.new_context(viewport=WIDTHS["wide"], ignore_https_errors=True)
        self.addCleanup(self.context.close)
        self.context.set_default_timeout(TIMEOUT * 500)
        if os.environ.get("CONSOLE_FROM_DISK"):
            self.context.route("**/console/**", from_disk)
        self.page = self.context.new_page()
        self.main, self.dialog = self.page.locator("main"), self.page.locator("dialog[open]")
        self.requests, errors = [], []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: errors.append(error.stack))
        self.page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
        self.addCleanup(lambda: self.assertEqual(errors, []))
        self.addCleanup(lambda: self.page.screenshot(path=SCREENSHOTS / f"end-of-{self._testMethodName}.png"))

    def open(self, appliance, *, signed_in=True):
        self.appliance = appliance
        self.page.goto(appliance.admin)
        if signed_in:
            self.sign_in(appliance.token())

    def sign_in(self, token):
        self.page.get_by_role("banner").get_by_role("button", name="Sign in").click()
        self.submit(token=token)

    def go(self, place):
        self.page.goto(f"{self.appliance.admin}/#/{place}")
        expect(self.page.locator("h1")).to_be_focused()
        expect(self.main).not_to_contain_text("Loading…")

    def api(self, route):
        return call(self.appliance, "GET", route)

    def card(self, title):
        return self.main.get_by_role("region", name=title, exact=True)

    def press(self, name, within=None):
        (within or self.main).get_by_role("button", name=name, exact=True).first.click()

    def field(self, name):
        return self.dialog.locator(f"[name={name}]")

    def fill(self, **values):
        for name, value in values.items():
            field = self.field(name)
            field.wait_for(state="attached")
            if field.evaluate("each => each.closest('details')?.open === false"):
                self.dialog.get_by_text("More settings").click()
            if isinstance(value, bool):
                field.set_checked(value)
            elif field.evaluate("each => each.localName") == "select":
                field.select_option(label=value)
            else:
                field.fill(value)

    def send(self, **values):
        """The form, once the appliance has answered."""
        self.fill(**values)
        form = self.dialog.locator("form").element_handle()
        self.dialog.locator("form > .actions > :last-child").click()
        self.until("an answer", lambda: form.evaluate("it => !it.isConnected || it.ariaBusy === 'false'"))
        return form

    def submit(self, **values):
        refusal = self.send(**values).evaluate(
            "it => it.isConnected && [...it.querySelectorAll('.refusal')].map(each => each.textContent)"
        )
        self.assertIs(refusal, False)

    def refusal_of(self, name):
        return self.dialog.locator(f"#field-{name}-error")

    def until(self, what, probe):
        # Playwright handles events only while it is called.
        return wait_for(what, lambda: self.page.wait_for_timeout(20) or probe())

    def refreshes(self, count):
        def rounds():
            return sum(each.url.endswith("/stats") for each in self.requests)

        end = rounds() + count + 1
        self.until("refreshes", lambda: rounds() >= end)

    def column(self, title, within=None):
        table = (within or self.main).locator("table").first
        return table.locator(f"td[data-title='{title}']").all_text_contents()

    def inspect(self, name):
        """Saves its screenshots. Nothing may be cut off, or fall short of WCAG AA."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE)
        is_dialog = self.dialog.count() > 0
        for width in [800, 1200]:
            self.page.set_viewport_size({"width": width, "height": 900})
            with self.subTest(name, width=width):
                self.assertEqual(self.page.evaluate(OVERFLOWING), [])
        for width, scheme, rules in [
            ("narrow", "dark", ["color-contrast"]),
            ("narrow", "light", WCAG_AA),
            ("wide", "dark", []),
            ("wide", "light", WCAG_AA),
        ]:
            self.page.set_viewport_size(WIDTHS[width])
            self.page.emulate_media(color_scheme=scheme)
            self.page.screenshot(path=SCREENSHOTS / f"{name}-{width}-{scheme}.png", full_page=not is_dialog)
            with self.subTest(name, width=width, scheme=scheme):
                self.assertEqual(self.page.evaluate(OVERFLOWING), [])
                self.assertEqual(rules and self.page.evaluate(VIOLATIONS, rules), [])
