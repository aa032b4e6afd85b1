"""Every view, with load and with faults, and by keyboard."""

import re
import subprocess
from urllib.parse import quote

from playwright.sync_api import expect

from ..appliance import ROCEWELL
from ..monitoring.load import SECRET, running
from . import nvme
from .case import SCREENSHOTS, SOURCE, Case, call, with_xfs

# Linux's default names differ only at their ends.
HOSTS = [
    f"nqn.2014-08.org.nvmexpress:uuid:4c4c4544-0042-3510-8052-b4c04f4d{end}" for end in [3931, 3932, 3933]
]
LONG_PATH = "/srv/storage/arrays/the-second-shelf/mounted-by-the-night-shift/images/archive-2026.img"
CONFIG = f"""
listener = [
    {{ name = "roce", protocol = "nvme-rdma", address = "127.0.0.1:4420" }},
    {{ name = "tcp", protocol = "nvme-tcp", address = "127.0.0.1:4420" }},
    {{ name = "s3", protocol = "s3", address = "127.0.0.1:9000" }},
]
pool = [{{ name = "fast", path = "data/fast" }}]
bucket = [{{ name = "models", path = "data/models", quota = "1GiB" }}]
access_key = [{{ id = "trainer", secret_file = "secret", buckets = {{ models = "read-write" }} }}]
volume = [{{ name = "archive", backend = "file", path = "{LONG_PATH}" }}]
"""
DB = "nqn.2026-12.io.rocewell:db"


class Views(Case):
    def setUp(self):
        super().setUp()
        appliance = with_xfs(self.stack, CONFIG)
        (appliance.directory / "secret").write_text(SECRET)
        appliance.start()
        # The limit leaves the browser some CPU.
        db = {"name": "db", "pool": "fast", "size": "256MiB", "max_iops": 800, "labels": {"team": "web"}}
        call(appliance, "POST", "volumes", db)
        call(appliance, "POST", "volumes", {"name": "scratch", "backend": "ram", "size": "16MiB"})
        call(appliance, "POST", "snapshots", {"name": "monday", "volume": "db"})
        call(appliance, "POST", "exports", {"name": "db", "volumes": ["db", "scratch"], "hosts": HOSTS[:2]})
        self.open(appliance)

    def bench(self, transport, host, seconds):
        url = f"nvme+{transport}://127.0.0.1:4420/{DB}"
        return [
            ROCEWELL,
            "bench",
            url,
            "--pattern",
            "mixed",
            "--depth",
            "2",
            "--seconds",
            seconds,
            "--hostnqn",
            host,
        ]

    def headline(self, plot):
        return self.page.locator(f"#{plot} .headline")

    def test_every_view(self):
        for transport, host in [("rdma", HOSTS[0]), ("tcp", HOSTS[1])]:
            self.stack.enter_context(running(self.bench(transport, host, "1800"), stderr=subprocess.DEVNULL))
        self.assertNotEqual(
            subprocess.run(self.bench("tcp", HOSTS[2], "1"), capture_output=True).returncode, 0
        )
        nvme.register(self.stack, DB, HOSTS[0], 0xABC)
        self.until("the hosts", lambda: len(self.api("connections")) == 6)
        queue = next(each for each in self.api("connections") if each["queue"] and each["listener"] == "roce")

        busy = ["pools/fast", "volumes/db", "exports/db", f"hosts/{quote(HOSTS[0])}", "listeners/roce"]
        busy.append(f"connections/{queue['id']}")
        others = ["volumes/archive", "snapshots/monday", "buckets/models", "access-keys/trainer"]
        menu = [link.get_attribute("href")[2:] for link in self.page.locator("nav a").all()]
        self.assertEqual(
            {place or "overview" for place in menu}, {each.stem for each in SOURCE.glob("views/*.js")}
        )
        for place in [*busy, *others, *reversed(menu)]:
            self.go(place)
            if place in busy or not place:
                expect(self.headline("iops")).to_have_text(re.compile("^[1-9]"))
            self.inspect(re.sub(r"/(nqn.*|\d+)", "-one", place).replace("/", "-") or "overview")
        self.page.screenshot(path=SCREENSHOTS / "page.png")

        expect(self.card("Problems")).to_contain_text(LONG_PATH)
        self.go("exports/db")
        (refusal,) = [each for each in self.api("events?kind=refusal") if each["host"] == HOSTS[2]]
        for text in [HOSTS[2], refusal["cause"][1:].replace("`", ""), refusal["cure"][1:].replace("`", "")]:
            expect(self.card("Recent events")).to_contain_text(text)

    def test_s3_alone_counts_as_traffic(self):
        expect(self.headline("bandwidth")).to_have_text("0 B/s")
        objects = [ROCEWELL, "bench", "s3+http://127.0.0.1:9000/models", "--depth", "1", "--seconds", "600"]
        keys = {"AWS_ACCESS_KEY_ID": "trainer", "AWS_SECRET_ACCESS_KEY": SECRET}
        with running(objects, env=keys, stderr=subprocess.DEVNULL):
            for place in ["buckets/models", "access-keys/trainer", "listeners/s3", ""]:
                self.go(place)
                expect(self.headline("bandwidth")).to_have_text(re.compile(r"^[1-9].* [kMG]B/s"))
        expect(self.headline("bandwidth")).to_have_text("0 B/s")

    def tab_to(self, text):
        focused = (
            "(it => it.labels?.[0]?.textContent ?? it.ariaLabel ?? it.textContent)(document.activeElement)"
        )
        for _ in range(60):
            self.page.keyboard.press("Tab")
            if self.page.evaluate(focused) == text:
                self.assertEqual(
                    self.page.evaluate("getComputedStyle(document.activeElement).outlineStyle"), "solid"
                )
                return
        self.fail(f"Tab does not reach {text}")

    def test_by_keyboard_alone(self):
        keys = self.page.keyboard
        self.page.set_viewport_size({"width": 390, "height": 844})
        for text in ["Menu", "Snapshots", "Create snapshot"]:
            self.tab_to(text)
            keys.press("Enter")
            expect(self.main).not_to_contain_text("Loading…")
        expect(self.field("volume")).to_be_focused()
        keys.type("db")
        self.tab_to("Name")
        keys.type("tuesday\n")
        expect(self.page.locator("h1")).to_have_text("tuesday")
        expect(self.dialog).to_have_count(0)
        self.tab_to("Delete")
        keys.press("Enter")
        expect(self.field("confirmation")).to_be_focused()
        keys.press("Escape")
        expect(self.main.get_by_role("button", name="Delete")).to_be_focused()
        keys.press("Space")
        expect(self.field("confirmation")).to_be_focused()
        keys.type("tuesday\n")
        expect(self.dialog).to_have_count(0)
        expect(self.page.locator("h1")).to_be_focused()
        self.assertEqual([each["name"] for each in self.api("snapshots")], ["monday"])

    def test_a_refresh_keeps_the_focus_the_selection_and_what_was_typed(self):
        self.go("volumes")
        link = self.main.get_by_role("link", name="scratch")
        self.press("Size")
        link.focus()
        link.select_text()
        self.assertEqual(self.column("Name"), ["archive", "db", "scratch"])
        call(self.appliance, "PATCH", "volumes/scratch", {"size": "300MiB"})
        self.until("the new order", lambda: self.column("Name") == ["archive", "scratch", "db"])
        expect(link).to_be_focused()
        self.assertEqual(self.page.evaluate("getSelection().toString()"), "scratch")

        self.press("Create volume")
        self.page.keyboard.type("half a na")
        self.page.keyboard.press("Shift+ArrowLeft")
        call(self.appliance, "POST", "volumes", {"name": "new", "backend": "null", "size": "1MiB"})
        self.refreshes(2)
        self.page.keyboard.type("ame")
        expect(self.field("name")).to_have_value("half a name")
