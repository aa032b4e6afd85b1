"""The checks. All but the last share one appliance, whose admin API is off loopback."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from ..appliance import wait_for
from .browser import ENTER, Browser
from .load import HOSTILE, PUBLIC_IP, BusyAppliance, make_network

ADMIN = f"http://{PUBLIC_IP}:9420"


def check_metrics(appliance: BusyAppliance) -> None:
    wait_for("both hosts' I/O", lambda: appliance.get("/metrics").count("rocewell_connection_info{") == 2)
    wait_for("S3 requests", lambda: "rocewell_access_key_latency_seconds_sum{" in appliance.get("/metrics"))
    metrics = appliance.get("/metrics")
    assert "onerror" in metrics and "rocewell_connection_latency_seconds_bucket{" in metrics, metrics
    subprocess.run([os.environ["PROMTOOL"], "check", "metrics"], input=metrics.encode(), check=True)
    series = [line.rpartition(" ")[0] for line in metrics.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series)), "a series appears twice"
    print(f"promtool finds nothing wrong in {len(series)} series")


def check_sign_in(browser: Browser, appliance: BusyAppliance) -> None:
    browser.open(ADMIN)
    wait_for("the form", lambda: browser.texts("#token"))
    assert not browser.texts("main")
    browser.type("#token", f"wrong-é{ENTER}")
    wait_for("the refusal", lambda: browser.texts("#refusal") == ["That is not the token."])
    warnings = browser.console_warnings()
    assert all("401" in warning for warning in warnings), warnings
    browser.type("#token", appliance.token() + ENTER)
    wait_for("the page", lambda: browser.texts("main"))
    browser.open(ADMIN)
    wait_for("the page again, with no question", lambda: browser.texts("#health") == ["Degraded"])


def check_names_on_loopback(browser: Browser) -> None:
    with ExitStack() as stack:
        appliance = BusyAppliance(stack, "127.0.0.1")
        browser.open(appliance.admin)

        def hosts() -> set[str]:
            return set(browser.texts("#connections td:first-child"))

        wait_for("connections without their names", lambda: hosts() == {"(withheld)"})
        assert browser.texts("#volumes td") and not browser.texts("#token")
        assert browser.texts("#buckets td") and not browser.texts("#keys td")
        browser.run("document.querySelector('#show-names').click()")
        browser.type("#token", f"wrong{ENTER}")
        wait_for("the refusal", lambda: browser.texts("#refusal") == ["That is not the token."])
        browser.type("#token", appliance.token() + ENTER)
        wait_for("the names", lambda: HOSTILE in hosts())
    wait_for("the page to forget the token", lambda: browser.run("return sessionStorage.length") == 0)


def check_figures(browser: Browser) -> None:
    traces = "return [...document.querySelectorAll('.trace')].map(each => each.getAttribute('d'))"
    wait_for(
        "two lines in each plot", lambda: sum(each.count("L") >= 10 for each in browser.run(traces)) == 6
    )
    wait_for("figures", lambda: all(text[0] in "123456789" for text in browser.texts("output")))
    volumes, queues = ["db", "scratch", "absent", "constructor"], ["1", "1", "admin", "admin"]
    wait_for("the volumes, busy ones first", lambda: browser.texts("#volumes td:first-child") == volumes)
    wait_for("the connections likewise", lambda: browser.texts("#connections td:nth-child(5)") == queues)
    assert browser.texts("#buckets td")[:4] == ["models", "1", "4 KiB", "1 GiB"]
    assert browser.texts("#keys td:first-child") == ["trainer"]
    assert browser.texts("#cores tbody tr") and "soft" in browser.texts("#transports td")


def check_text_stays_text(browser: Browser) -> None:
    assert browser.texts("#connections td:first-child").count(HOSTILE) == 2
    assert any("/<i>absent</i>\\u{202e}.img" in text for text in browser.texts("#volumes td"))
    assert browser.run("return document.querySelectorAll('main img, main i').length") == 0
    loaded = browser.run("return performance.getEntriesByType('resource').map(each => each.name)")
    assert loaded and all(url.startswith(f"{ADMIN}/") for url in loaded), loaded
    assert (warnings := browser.console_warnings()) == [], warnings
    attempt = "try { document.createElement('p').innerHTML = '<i>' } catch (error) { return error.name }"
    assert browser.run(attempt) == "TypeError", "the policy lets a string become markup"


def check_changes(browser: Browser, appliance: BusyAppliance) -> None:
    browser.type("#connections input", "APP1")
    assert browser.texts("#connections td:nth-child(2)") == ["scratch", "scratch"]
    for load in appliance.loads:
        load.terminate()

    def has_only_s3() -> bool:
        busy = "return [...document.querySelectorAll('#iops output, #volumes td:nth-child(5)')]"
        total, *volumes = browser.run(f"{busy}.map(each => each.textContent !== '0')")
        return bool(total) and not any(volumes)

    wait_for("a total that is S3's alone", has_only_s3)
    appliance.s3_load.terminate()
    wait_for("the load to end", lambda: browser.texts("#iops output") == ["0"])
    appliance.process.kill()
    wait_for("the page to notice", lambda: browser.texts("#health") == ["Unreachable"])


def main(screenshots: Path) -> None:
    with ExitStack() as stack:
        make_network()
        appliance = BusyAppliance(stack, PUBLIC_IP)
        check_metrics(appliance)
        browser = Browser(stack)
        check_sign_in(browser, appliance)
        check_figures(browser)
        for scheme in ["light", "dark"]:
            browser.screenshot(screenshots / f"page-{scheme}.png", scheme)
        check_text_stays_text(browser)
        check_changes(browser, appliance)
        check_names_on_loopback(browser)
    print(f"the page works; its screenshots are in {screenshots}")


main(Path(sys.argv[1]))
