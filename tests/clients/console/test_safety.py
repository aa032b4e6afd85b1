"""Names stay text, the token stays in the console, and another site gets nowhere."""

import json
import re
import signal
import ssl
import subprocess
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from playwright.sync_api import expect

from ..appliance import Appliance
from ..monitoring.load import HOSTILE, PUBLIC_IP
from . import nvme
from .case import Case, call

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(1)</script>"
CONFIG = """
listener = [{ name = "tcp", protocol = "nvme-tcp", address = "127.0.0.1:4420" }]
volume = [
    { name = "absent", backend = "file", path = "/<i>absent</i>\\u202e.img" },
    { name = "constructor", backend = "ram", size = "1MiB" },
]
"""
ATTEMPTS = """async admin => {
    const body = JSON.stringify({name: 'planted', backend: 'null', size: '1MiB'});
    const outcome = (route, rest) => fetch(`${admin}/api/v1/${route}`, {credentials: 'include', ...rest})
        .then(answer => answer.type, error => error.name);
    return [
        await outcome('status'),
        await outcome('volumes', {method: 'POST', body, mode: 'no-cors'}),
        await outcome('volumes/constructor', {method: 'DELETE'}),
    ];
}"""


class OtherSite(BaseHTTPRequestHandler):
    """It notes the headers that it is sent."""

    def do_GET(self):
        self.server.seen.append(str(self.headers))
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><title>Another site</title>")

    def log_message(self, *_):
        pass


@contextmanager
def other_site(port):
    with ThreadingHTTPServer(("127.0.0.1", port), OtherSite) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.seen
        finally:
            server.shutdown()


class Safety(Case):
    def start(self, ip="127.0.0.1"):
        appliance = Appliance(self.stack, ip, CONFIG)
        appliance.start()
        return appliance

    def check_that_the_token_was_never_sent_or_stored(self, token):
        sent = [f"{each.url} {each.headers} {each.post_data}" for each in self.requests]
        stored = self.page.evaluate("JSON.stringify([sessionStorage, localStorage, location.href])")
        self.assertNotIn(token, "".join(sent) + stored + self.page.content())
        self.assertEqual(self.context.cookies(), [])
        self.assertEqual(
            [each.url for each in self.requests if not each.url.startswith(self.appliance.admin)], []
        )

    def test_names_stay_text(self):
        appliance = self.start()
        export = {"name": "e", "volumes": ["constructor"], "hosts": [HOSTILE], "labels": {"note": MARKUP}}
        nvme.register(self.stack, call(appliance, "POST", "exports", export)["nqn"], HOSTILE, 1)
        with self.assertRaises(AssertionError):
            nvme.register(self.stack, "nqn.2026-12.io.rocewell:e", "nqn.2026-12.com.example:<b>`stranger`", 1)
        self.open(appliance, signed_in=False)
        self.go("connections")
        self.assertEqual(set(self.column("Host or key")) - {""}, {"(withheld)"})
        self.sign_in(appliance.token())
        for place, text in [
            ("", "/<i>absent</i>\\u{202e}.img"),
            ("connections", HOSTILE),
            ("events", "<b>`stranger`"),
            ("exports/e", MARKUP),
            ("volumes/constructor", HOSTILE),
            (f"hosts/{quote(HOSTILE, safe='')}", "Authentication"),
            (f"volumes/{quote(MARKUP, safe='')}", MARKUP),
            ("volumes/__proto__", "no such volume"),
            ("volumes/%E0%A4%A", "No such page"),
            ("constructor", "No such page"),
        ]:
            self.go(place)
            expect(self.main).to_contain_text(text)
            expect(self.main.locator("img, script, i")).to_have_count(0)
        attempt = "() => { try { document.body.innerHTML = '<i>' } catch (error) { return error.name } }"
        self.assertEqual(self.page.evaluate(attempt), "TypeError", "the policy lets a string become markup")
        self.check_that_the_token_was_never_sent_or_stored(appliance.token())

    def test_another_site_can_neither_act_nor_read(self):
        self.open(self.start())
        admin = self.appliance.admin
        self.stack.enter_context(other_site(8080))
        # In the same tab, which has the ticket.
        self.page.goto("http://127.0.0.1:8080/")
        self.assertEqual(self.page.evaluate("sessionStorage.length"), 0)
        self.assertEqual(self.page.evaluate(ATTEMPTS, admin), ["TypeError", "opaque", "TypeError"])
        self.assertEqual([each["name"] for each in self.api("volumes")], ["absent", "constructor"])

        other = self.context.new_page()
        other.goto("http://127.0.0.1:8080/")
        frame = """src => new Promise(onload =>
            document.body.append(Object.assign(document.createElement('iframe'), {src, onload})))"""
        other.evaluate(frame, admin)
        self.assertEqual(other.frames[1].url, "chrome-error://chromewebdata/")
        with other.expect_popup() as popup:
            other.evaluate("admin => { window.opened = open(`${admin}/#/volumes/constructor`) }", admin)
        expect(popup.value.get_by_role("button", name="Sign in")).to_be_visible()
        self.assertTrue(other.evaluate("opened.closed"), "the site can still steer the console's window")

    def squat(self):
        """What the console sends to another server on the port, while the appliance is away."""
        self.appliance.process.terminate()
        self.appliance.process.wait()
        with other_site(9420) as seen:
            expect(self.page.locator("#alert")).to_contain_text("Something other than the appliance")
            self.until("two rounds", lambda: len(seen) > 1)
        self.appliance.start()
        expect(self.page.locator("#health")).to_contain_text("Degraded")
        self.assertNotIn(self.appliance.token(), "".join(seen))
        return "".join(seen)

    def test_whoever_has_the_port_next_gets_nothing_of_use(self):
        self.open(self.start())
        self.assertIn("rocewell-challenge", self.squat())
        # After a reload it has only its ticket.
        self.page.reload()
        expect(self.page.get_by_role("button", name="Sign out")).to_be_visible()
        ticket = re.search(r"Bearer \S+", self.squat())[0]
        request = urllib.request.Request(
            f"{self.appliance.admin}/api/v1/status", headers={"Authorization": ticket}
        )
        with urllib.request.urlopen(request) as answer:
            self.assertEqual(json.load(answer)["token"], "none")
        expect(self.page.get_by_role("button", name="Sign in")).to_be_visible()

    def test_off_loopback_on_https(self):
        appliance = Appliance(
            self.stack,
            PUBLIC_IP,
            "admin.tls_cert_file = 'cert.pem'\nadmin.tls_key_file = 'key.pem'\n" + CONFIG,
        )
        make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem"
        names = ["-subj", "/CN=rocewell", "-addext", f"subjectAltName=IP:{PUBLIC_IP}"]
        subprocess.run([*make.split(), *names], cwd=appliance.directory, check=True, capture_output=True)
        trust = ssl.create_default_context(cafile=appliance.directory / "cert.pem")
        urllib.request.install_opener(urllib.request.build_opener(urllib.request.HTTPSHandler(context=trust)))
        self.addCleanup(urllib.request.install_opener, None)
        appliance.admin = f"https://{PUBLIC_IP}:9420"
        appliance.start()

        self.appliance = appliance
        self.page.goto(f"{appliance.admin}/#/volumes/constructor")
        expect(self.page.locator("#health")).to_have_text("Locked")
        self.inspect("locked")
        self.page.wait_for_timeout(2500)
        self.assertEqual(appliance.log().count("code=no-token"), 1, "a locked console keeps asking")
        self.sign_in((appliance.directory / "state/monitor.token").read_text())
        expect(self.page.locator("h1")).to_have_text("constructor")
        expect(self.page.get_by_role("banner")).to_contain_text("Read-only")
        self.go("volumes")
        self.press("Create volume")
        self.submit(token=appliance.token())
        self.submit(name="remote", size="1MiB")
        self.assertEqual(self.api("volumes/remote")["backend"], "ram")
        self.page.reload()
        expect(self.page.locator("h1")).to_have_text("remote")
        self.check_that_the_token_was_never_sent_or_stored(appliance.token())

        (appliance.directory / "state/admin.token").write_text("another-token-for-the-test")
        appliance.process.send_signal(signal.SIGHUP)
        expect(self.page.locator("#health")).to_have_text("Locked")
        expect(self.main).not_to_contain_text("remote")
        self.sign_in(appliance.token())
        self.press("Sign out", self.page.get_by_role("banner"))
        expect(self.page.locator("#health")).to_have_text("Locked")
        self.assertEqual(self.page.evaluate("sessionStorage.length"), 0)

    def test_off_loopback_on_plain_http(self):
        self.open(self.start(PUBLIC_IP), signed_in=False)
        self.press("Enter the token")
        expect(self.dialog).to_contain_text("unencrypted")
        self.send(token="wrong-é")
        expect(self.refusal_of("token")).to_have_text("That is not the token")
        self.submit(token=self.appliance.token())
        self.page.reload()
        expect(self.page.locator("#health")).to_have_text("Degraded: 1 problem")
