"""What the console says when there is much, and when something is wrong."""

import os
import re
import signal
from contextlib import contextmanager

from playwright.sync_api import expect

from ..appliance import Appliance
from .case import SCREENSHOTS, Case

SINCE = r"since \d\d:\d\d:\d\d"


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Faults(Case):
    def start(self, config):
        appliance = Appliance(self.stack, "127.0.0.1", config)
        appliance.start()
        self.open(appliance)
        self.health, self.alert = self.page.locator("#health"), self.page.locator("#alert")

    def test_one_offline_volume_among_as_many_as_there_may_be(self):
        volumes = [f'name = "v{number}"\nbackend = "null"\nsize = "{number}MiB"' for number in range(1, 1023)]
        volumes += [
            'name = "db"\nbackend = "null"\nsize = "1MiB"',
            'name = "z"\nbackend = "file"\npath = "gone"',
        ]
        self.start("".join(f"[[volume]]\n{each}\n" for each in volumes))
        expect(self.health).to_have_text("Degraded: 1 problem")
        self.card("Problems").get_by_role("link", name="z").click()
        expect(self.card("Problems")).to_contain_text("Cure: Mount its disk")
        self.go("volumes")
        summary = self.main.locator(".summary")
        expect(summary).to_have_text("1\N{EN DASH}25 of 1024 volumes")
        self.assertEqual(self.column("Name")[0], "z")
        self.inspect("volumes-many")
        self.press("Size")
        self.assertEqual(self.column("Name")[:3], ["z", "v1022", "v1021"])
        self.press("Name")
        self.assertEqual(self.column("Name")[:13], ["z", "db", *(f"v{number}" for number in range(1, 12))])
        self.press("Next")
        self.assertEqual(self.column("Name")[0], "v24")
        self.press("Last")
        expect(summary).to_have_text("1001\N{EN DASH}1024 of 1024 volumes")
        self.assertEqual(self.column("Name")[-1], "v1022")

        self.assertGreater(sum("db" in (each["uuid"] or "") for each in self.api("volumes")), 1)
        search = self.main.get_by_role("searchbox")
        for words, names in [("DB", ["db"]), ("offline", ["z"]), ("v1000 null", ["v1000"]), ("nothing", [])]:
            search.fill(words)
            self.assertEqual(self.column("Name"), names)
        self.refreshes(1)
        expect(search).to_be_focused()
        expect(search).to_have_value("nothing")

    def test_frozen_restarted_and_stopped(self):
        self.start('volume = [{ name = "db", backend = "null", size = "1MiB" }]')
        iops, processes = self.page.locator("#iops"), self.api("status")["processes"]
        expect(iops.locator(".headline")).to_have_text("0")
        with frozen(processes["dataplane"]):
            expect(self.health).to_contain_text("Down")
            expect(self.alert).to_contain_text(re.compile(f"No I/O has been served {SINCE}"))
            self.page.screenshot(path=SCREENSHOTS / "down.png")
        expect(self.health).to_have_text("Healthy")

        with frozen(processes["control"]):
            expect(self.alert).to_contain_text(re.compile(f"has not answered {SINCE}"))
            expect(self.health).to_have_text("No answer")
            expect(iops.locator(".headline")).to_have_text("\N{EN DASH}")
            expect(iops).not_to_contain_text("now")
        expect(self.health).to_have_text("Healthy")
        expect(self.alert).to_be_hidden()

        os.kill(self.api("status")["processes"]["control"], signal.SIGKILL)
        expect(
            self.card("Recent events").locator("tr", has_text="restart").filter(has_text="Control").first
        ).to_be_visible()
        self.go("appliance")
        self.press("Set the log level")
        self.submit(level="warn")
        self.assertEqual(self.api("log-level"), {"level": "warn"})

        self.go("")
        self.appliance.process.terminate()
        self.appliance.process.wait()
        expect(self.alert).to_contain_text(re.compile(f"has not answered {SINCE}"))
        self.inspect("stopped")
        self.go("volumes")
        self.press("Create volume")
        self.send(name="late", size="1MiB")
        expect(self.dialog.get_by_role("alert")).to_contain_text("did not answer")
        self.appliance.start()
        expect(self.health).to_have_text("Healthy")
        self.submit()
        self.assertEqual(self.api("volumes/late")["size"], 1 << 20)
        self.assertEqual(
            self.api("events?kind=refusal"), [], "the console's old ticket counts as a wrong token"
        )

    def test_forms_say_what_was_meant(self):
        self.start("")
        self.go("listeners")
        self.press("Create listener")
        expect(self.dialog).to_contain_text("Without a port it is 4420")
        self.press("Cancel", self.dialog)
        self.go("access-keys")
        self.press("Create access key")
        self.send(id="app", buckets="models")
        expect(self.refusal_of("buckets")).to_contain_text("as models=read")
        self.submit(buckets="models=manage")
        self.press("Close", self.dialog)
        self.go("events")
        expect(self.main.get_by_role("link", name="app")).to_have_attribute("href", "#/access-keys/app")
