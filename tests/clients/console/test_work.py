"""An operator's work, from an empty appliance on. Every change is checked through the API."""

import json
import re
import shutil
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect

from . import nvme
from .case import Case, call, with_xfs

HOST = "nqn.2026-12.com.example:app1"
HOST_KEY = "DHHC-1:00:ia6zGodOr4SEG0Zzaw398rpY0wqipUWj4jWjUh4HWUz6aQ2n:"
KINDS = ["pools", "volumes", "snapshots", "exports", "hosts", "listeners", "buckets", "access-keys"]
# PUT does what the forms do by POST and PATCH.
SAME_AS_OTHERS = re.compile(rf"PUT /api/v1/({'|'.join(KINDS)})/\{{\w+\}}(\?existing)?")
# Each takes only its default.
FIELDS_WITHOUT_A_CHOICE = {"partition_key", "reset_on_failure"}


class Work(Case):
    def test_every_change_that_the_api_has(self):
        appliance = with_xfs(self.stack, "gateway.id = 1\n")
        appliance.start()
        self.open(appliance, signed_in=False)
        self.begin()
        self.edit_and_be_refused()
        self.share_with_hosts()
        self.take_snapshots()
        self.serve_objects()
        self.accept_what_was_replaced()
        self.reload_and_drain()
        self.check_that_forms_have_every_field()
        self.delete_everything()
        self.check_that_every_route_was_used()

    def create(self, noun, **values):
        self.go(noun.replace(" ", "-") + "s")
        self.press(f"Create {noun}")
        self.submit(**values)

    def do(self, button, within=None, **values):
        self.press(button, within)
        self.submit(**values)

    def begin(self):
        steps = self.card("How to begin")
        expect(steps).to_be_visible()
        self.inspect("empty")
        self.press("Create pool", steps)
        self.send(token="not-the-token")
        expect(self.refusal_of("token")).to_have_text("That is not the token")
        self.send(token=(self.appliance.directory / "state/monitor.token").read_text())
        expect(self.refusal_of("token")).to_have_text("That token can only read")
        self.submit(token=self.appliance.token())
        self.submit(name="fast", path="fast")
        expect(self.page).to_have_url(re.compile("#/pools/fast$"))
        self.do("Create volume", name="db", size="64 MiB", labels="team=web")
        self.create("listener", name="tcp", address="127.0.0.1:4420")
        self.go("")
        expect(steps.get_by_text("done", exact=True)).to_have_count(3)
        self.go("volumes/db")
        self.press("Create export")
        self.send()
        expect(self.refusal_of("hosts")).to_contain_text("or admit any host")
        self.submit(hosts=HOST)
        export, volume = self.api("exports/db"), self.api("volumes/db")
        self.assertEqual((export["volumes"], export["hosts"]), ([{"name": "db", "nsid": 1}], [HOST]))
        self.assertEqual(
            (volume["pool"], volume["size"], volume["labels"]), ("fast", 64 << 20, {"team": "web"})
        )
        self.context.grant_permissions(["clipboard-read", "clipboard-write"])
        self.press("Copy the command for tcp")
        expect(self.page.locator("#toast")).to_have_text("Copied.")
        (connect,) = self.api("exports/db/connect")
        self.assertEqual(self.page.evaluate("navigator.clipboard.readText()"), connect["command"])

    def edit_and_be_refused(self):
        self.go("volumes")
        self.press("Create volume")
        for name, values, cause in [
            ("size", {"name": "logs", "size": "lots"}, "size"),
            ("labels", {"size": "1GiB", "labels": "team"}, "KEY=VALUE"),
            ("name", {"name": "db", "labels": "team=db"}, "db"),
            ("size", {"name": "logs", "size": "1TiB"}, "needs 1024 GiB"),
        ]:
            self.send(**values)
            expect(self.refusal_of(name)).to_contain_text(cause)
            expect(self.field(name)).to_be_focused()
            for typed, value in values.items():
                expect(self.field(typed)).to_have_value(value)
        self.inspect("form-refused")
        self.submit(size="1000MiB")
        expect(self.card("Details")).to_contain_text("1000 MiB")

        self.go("volumes/db")
        self.press("Edit")
        expect(self.field("size")).to_have_value("64 MiB")
        awkward = {"note": ' spaces, a "quote" and \u202e '}
        call(self.appliance, "PATCH", "volumes/db", {"max_iops": 500, "labels": awkward})
        self.send(size="128MiB")
        expect(self.dialog.get_by_role("alert")).to_contain_text("IOPS limit is now 500")
        self.assertEqual(self.api("volumes/db")["size"], 64 << 20)
        self.submit()
        volume = self.api("volumes/db")
        self.assertEqual((volume["size"], volume["max_iops"]), (128 << 20, 500))
        self.press("Edit")
        self.submit(max_iops="", labels=self.field("labels").input_value() + "\nteam=db")
        volume = self.api("volumes/db")
        self.assertEqual((volume["max_iops"], volume["labels"]), (None, {**awkward, "team": "db"}))

        self.go("pools/fast")
        self.do("Edit", overcommit=True)
        self.assertTrue(self.api("pools/fast")["overcommit"])
        self.create("listener", name="spare", address="127.0.0.1:4421", tls="optional")
        self.do("Edit", protocol="NVMe over RoCE", dscp="26")
        listener = self.api("listeners/spare")
        self.assertEqual((listener["protocol"], listener["tls"], listener["dscp"]), ("nvme-rdma", "off", 26))

    def share_with_hosts(self):
        other = "nqn.2026-12.com.example:a/b?c#d%2e"
        self.go("exports/db")
        self.press("Add volume")
        self.send(volume="logs", nsid="1")
        expect(self.dialog).to_contain_text("NSID")
        self.submit(nsid="7", read_only=True)
        self.do("Add host", nqn=other)
        export = self.api("exports/db")
        self.assertEqual(export["volumes"][1], {"name": "logs", "nsid": 7, "read_only": True})
        self.assertEqual(export["hosts"], [HOST, other])
        self.do("Change logs", read_only=False)
        self.assertEqual(self.api("exports/db")["volumes"][1], {"name": "logs", "nsid": 7})
        self.do("Remove logs")
        self.do(f"Remove {other}")
        self.do("Edit", any_host=True)
        self.assertEqual(self.api("exports/db")["hosts"], "any")
        self.do("Edit", any_host=False, hosts=HOST)
        export = self.api("exports/db")
        self.assertEqual((len(export["volumes"]), export["hosts"]), (1, [HOST]))
        self.assertIn("listeners", export["chosen"], "an edit fixed what the appliance chooses")

        self.create("host", nqn=other, secret=HOST_KEY)
        expect(self.page.locator("h1")).to_have_text(other)
        self.do("Edit", labels="rack=7")
        expect(self.card("Details")).to_contain_text("one-way")
        self.do("Edit", remove_secret=True)
        expect(self.card("Details")).not_to_contain_text("one-way")
        self.do("Delete")
        self.assertEqual([host["nqn"] for host in self.api("hosts")], [HOST])

        with ExitStack() as connected:
            nvme.register(connected, export["nqn"], HOST, 0xABC)
            self.go("volumes/db")
            expect(self.card("Reservation")).to_contain_text("0xabc")
            self.do("Clear the reservation", confirmation="db")
            self.assertEqual(self.api("volumes/db/reservation")["registrants"], [])
            admin = self.api("connections")[0]
            self.go(f"connections/{admin['id']}")
            self.press("Drop")
            # As after a restart of the dataplane, the id is now another connection's.
            reused = f"**/api/v1/connections/{admin['id']}"
            self.page.route(reused, lambda route: route.fulfill(json=admin | {"peer": "192.0.2.1:1"}))
            self.send()
            expect(self.dialog).to_contain_text("That connection has ended")
            self.page.unroute(reused)
            self.submit()
            self.until("the connections to end", lambda: not self.api("connections"))

    def take_snapshots(self):
        def content(name, new=b""):
            with open(self.api(f"volumes/{name}")["stored_at"], "r+b" if new else "rb") as file:
                return file.write(new) if new else file.read(6)

        content("db", b"monday")
        self.go("volumes/db")
        self.do("Create snapshot", name="monday")
        self.do("Edit", labels="keep=yes")
        self.assertEqual(self.api("snapshots/monday")["labels"], {"keep": "yes"})
        content("db", b"friday")
        self.do("Clone", name="copy")
        self.assertEqual(content("copy"), b"monday")
        self.go("volumes/db")
        self.press("Roll back")
        expect(self.dialog).to_contain_text(
            "written to volume db since snapshot monday was taken is destroyed"
        )
        self.send(confirmation="monday")
        expect(self.refusal_of("confirmation")).to_have_text("That is not db")
        self.assertEqual(content("db"), b"friday")
        self.submit(confirmation="db")
        self.assertEqual(content("db"), b"monday")

        # A job that rotates snapshots takes one of the same name while the question waits.
        call(self.appliance, "POST", "snapshots", {"name": "nightly", "volume": "db"})
        self.go("snapshots/nightly")
        self.press("Roll back")
        taken = self.api("snapshots/nightly")["created"]

        def take_again():
            call(self.appliance, "DELETE", "snapshots/nightly")
            call(self.appliance, "POST", "snapshots", {"name": "nightly", "volume": "db"})
            return self.api("snapshots/nightly")["created"] != taken

        self.until("a later snapshot", take_again)
        self.send(confirmation="db")
        expect(self.dialog).to_contain_text("This snapshot has changed since you were asked")
        self.press("Cancel", self.dialog)
        call(self.appliance, "DELETE", "snapshots/nightly")

        self.go("volumes/copy")
        self.do("Delete", keep_data=True)
        self.go("pools/fast")
        self.do("Serve copy")
        self.assertEqual(content("copy"), b"monday")

    def serve_objects(self):
        self.create("bucket", name="models", quota="1GiB")
        self.do("Edit", quota="")
        self.assertIsNone(self.api("buckets/models")["quota"])
        self.do("Delete")
        self.press("Create bucket")
        self.send(name="models")
        expect(self.dialog).to_contain_text("existing")
        self.submit(existing=True)
        self.do("Create access key", id="trainer")
        secret = self.dialog.locator("pre").first.text_content()
        (file,) = (self.appliance.directory / "state/keys").glob("*trainer*")
        self.assertEqual(secret, file.read_text().strip())
        self.inspect("secret")
        self.press("Close", self.dialog)
        self.do("Add right", target="run-*/logs/*", access="read-write")
        self.do("Change models", access="manage")
        self.do("Edit", max_buckets="3")
        key = self.api("access-keys/trainer")
        self.assertEqual(
            (key["buckets"], key["max_buckets"]), ({"models": "manage", "run-*/logs/*": "read-write"}, 3)
        )
        self.do("Remove run-*/logs/*")
        self.assertEqual(self.api("access-keys/trainer")["buckets"], {"models": "manage"})

    def accept_what_was_replaced(self):
        data = self.appliance.directory / "data"
        self.create("pool", name="lost", path="lost")
        self.create("volume", name="image", backend="A file or a device", path="a.img", size="1MiB")
        uuid = self.api("volumes/image")["uuid"]
        call(self.appliance, "POST", "volumes", {"name": "old", "pool": "lost", "size": "1MiB"})
        call(self.appliance, "POST", "snapshots", {"name": "twin", "volume": "old"})
        call(self.appliance, "DELETE", "volumes/old")
        (data / "lost").rename(data / "gone")
        shutil.copy(data / "a.img", data / "b.img")
        (data / "b.img").rename(data / "a.img")
        (data / "models/bucket.json").unlink()
        for place, values in [
            ("pools/lost", {}),
            ("volumes/image", {"keep_identity": True}),
            ("buckets/models", {}),
        ]:
            self.go(place)
            expect(self.card("Problems")).to_contain_text("Cure:")
            self.do("Accept", confirmation=place.split("/")[1], **values)
            self.until(f"{place} to be online", lambda place=place: self.api(place)["state"] == "online")
        self.assertEqual(self.api("volumes/image")["uuid"], uuid)

        # The lost disk turns up, with a name that has been used again.
        self.create("snapshot", volume="db", name="twin")
        self.create("pool", name="found", path="gone")
        self.go("snapshots/twin")
        self.press("Delete")
        call(self.appliance, "DELETE", "snapshots/twin?pool=fast")
        self.send(pool="fast", confirmation="twin")
        expect(self.dialog.get_by_role("alert")).to_contain_text("has changed since you were asked")
        self.submit(pool="found")
        deletions = [urlsplit(each.url).query for each in self.requests if each.method == "DELETE"]
        self.assertEqual([query for query in deletions if "pool=" in query], ["pool=found"])
        self.assertNotIn("twin", [each["name"] for each in self.api("snapshots")])
        self.create("snapshot", volume="db", name="twin")
        self.assertEqual([each["pool"] for each in self.api("snapshots") if each["name"] == "twin"], ["fast"])

    def reload_and_drain(self):
        config = self.appliance.directory / "rocewell.toml"
        before = config.read_text()
        config.write_text(f"""{before}volume = [
            {{ name = "scratch", backend = "ram", size = "1MiB" }},
            {{ name = "shared", backend = "rbd", pool = "rbd", image = "a", ceph_config = "absent.conf" }},
        ]""")
        self.go("appliance")
        self.do("Set the log level", level="debug")
        self.assertEqual(self.api("log-level"), {"level": "debug"})
        self.do("Reload the config file")
        self.press("Show the running config")
        expect(self.dialog).to_contain_text('name = "scratch"')
        self.press("Close", self.dialog)
        self.go("volumes/scratch")
        expect(self.main).to_contain_text("The config file owns this volume")
        expect(self.main.get_by_role("button", name=re.compile("Edit|Delete"))).to_have_count(0)
        # Without a Ceph cluster there is no image to hand over.
        self.go("volumes/shared")
        self.press("Hand over")
        self.send()
        expect(self.dialog.get_by_role("alert")).to_contain_text("own")
        self.press("Cancel", self.dialog)

        config.write_text(before)
        self.go("appliance")
        self.press("Reload the config file")
        expect(self.field("force")).to_be_hidden()
        self.send()
        expect(self.dialog).to_contain_text("scratch")
        self.submit(force=True, confirmation="force")

        # As after a restart by systemd that found a RAM volume undeclared.
        cure = "free it with `rocewell reload --force`"
        status = self.api("status") | {
            "problems": [{"resource": "volume kept", "cause": "held", "cure": cure}]
        }
        self.page.route("**/api/v1/status*", lambda route: route.fulfill(json=status))
        self.refreshes(2)
        self.press("Reload the config file")
        self.fill(force=True)
        expect(self.dialog).to_contain_text("volume kept (held)")
        self.submit(confirmation="force")
        self.page.unroute("**/api/v1/status*")
        self.assertEqual(sum(each.url.endswith("reload?force=true") for each in self.requests), 2)
        self.go("gateway")
        self.do("Drain")
        self.assertTrue(self.api("gateway")["drained"])
        self.do("Resume")
        self.assertFalse(self.api("gateway")["drained"])

    def check_that_forms_have_every_field(self):
        document = json.loads(self.appliance.get("/openapi.json"))
        for kind in KINDS:
            body = document["paths"][f"/api/v1/{kind}"]["post"]["requestBody"]["content"]["application/json"]
            schema = document["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]
            self.go(kind)
            self.press(f"Create {kind[:-1].replace('-', ' ')}")
            names = self.dialog.locator("[name]").evaluate_all("all => all.map(each => each.name)")
            self.assertEqual(set(schema["properties"]) - FIELDS_WITHOUT_A_CHOICE - set(names), set(), kind)
            self.page.keyboard.press("Escape")

    def delete_everything(self):
        self.go("volumes/logs")
        self.press("Delete")
        expect(self.dialog).to_contain_text("All data of volume logs is destroyed: 1000 MiB")
        self.inspect("form-deletion")
        call(self.appliance, "DELETE", "volumes/logs")
        call(self.appliance, "POST", "volumes", {"name": "logs", "pool": "fast", "size": "1MiB"})
        self.send(confirmation="logs")
        expect(self.dialog).to_contain_text("has changed since you were asked")
        self.assertEqual(self.api("volumes/logs")["state"], "online")
        self.press("Cancel", self.dialog)
        for place, values in {
            "exports/db": {},
            **{f"snapshots/{name}": {"confirmation": name} for name in ["monday", "twin"]},
            **{f"volumes/{name}": {"confirmation": name} for name in ["db", "logs", "copy"]},
            "volumes/image": {"delete_file": True, "confirmation": "image"},
            "access-keys/trainer": {},
            "buckets/models": {"delete_objects": True, "confirmation": "models"},
            **{
                place: {}
                for place in ["pools/fast", "pools/lost", "pools/found", "listeners/tcp", "listeners/spare"]
            },
        }.items():
            self.go(place)
            self.do("Delete", **values)
        self.assertEqual({kind: self.api(kind) for kind in KINDS}, {kind: [] for kind in KINDS})
        self.assertFalse((self.appliance.directory / "data/a.img").exists())

    def check_that_every_route_was_used(self):
        sent = [(each.method, urlsplit(each.url)) for each in self.requests]
        unused = []
        for path, methods in json.loads(self.appliance.get("/openapi.json"))["paths"].items():
            pattern = re.sub(r"\{\w+\}", "[^/]+", path)
            for method in {"POST", "PUT", "PATCH", "DELETE"} & {each.upper() for each in methods}:
                queries = [
                    parse_qs(url.query)
                    for by, url in sent
                    if by == method and re.fullmatch(pattern, url.path)
                ]
                parameters = [
                    each["name"]
                    for each in methods[method.lower()].get("parameters", [])
                    if each["in"] == "query"
                ]
                unused += [] if queries else [f"{method} {path}"]
                unused += [
                    f"{method} {path}?{name}"
                    for name in parameters
                    if not any(name in each for each in queries)
                ]
        self.assertEqual([each for each in unused if not SAME_AS_OTHERS.fullmatch(each)], [])
