"""The alert rules and the dashboard, against promtool and against what an appliance really exports."""

import json
import os
import re
import subprocess
import unittest
from pathlib import Path

import yaml
from botocore.exceptions import ClientError

from .case import TelemetryCase

SHIPPED = Path(__file__).parents[3] / "config/monitoring"
RULE_TESTS = Path(__file__).with_name("alerts.test.yml")
RULES = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"][0]["rules"]
CASES = yaml.safe_load(RULE_TESTS.read_text())["tests"]
DASHBOARD = json.loads((SHIPPED / "dashboard.json").read_text())
TARGET = {"instance": "a:9420", "job": "rocewell"}
# What Grafana puts in, with "All" chosen.
VARIABLES = {"$instance": TARGET["instance"], "$volume": ".+", "$bucket": ".+", "$__rate_interval": "2m"}


def promtool(*words):
    result = subprocess.run([os.environ["PROMTOOL"], *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def selectors(query):
    """Each with its matchers: a label, an operator and a value."""
    for name, matchers in re.findall(r"\b(rocewell_\w+)(\{.*?\})?", query):
        yield name, re.findall(r'(\w+)(=~|!=|=)"(.*?)"', matchers)


def filled(query):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], query)


class Rules(unittest.TestCase):
    def test_promtool_accepts_the_rules_and_their_tests(self):
        promtool("check", "rules", "--lint-fatal", SHIPPED / "alerts.yml")
        promtool("test", "rules", RULE_TESTS)

    def test_each_alert_fires_in_one_test_is_silent_in_another_and_is_in_the_manual(self):
        tested = {
            (it["alertname"], bool(it.get("exp_alerts"))) for case in CASES for it in case["alert_rule_test"]
        }
        self.assertEqual(tested, {(rule["alert"], fires) for rule in RULES for fires in [True, False]})
        manual = (SHIPPED / "../../docs/reference/telemetry.md").read_text()
        self.assertEqual(
            re.findall(r"^\| `(Rocewell\w+)`", manual, re.MULTILINE), [it["alert"] for it in RULES]
        )


class Queries(TelemetryCase):
    def samples(self):
        return [(it.name, it.labels | TARGET, it.value) for each in self.families() for it in each.samples]

    def use_s3(self):
        self.bench("rdma", "--seconds", "0.1")
        self.assertRaises(
            ClientError, self.s3().put_object, Bucket="models", Key="large", Body=bytes(9 << 20)
        )

    def assert_exported(self, query, samples):
        known = {"le"}
        for name, matchers in selectors(query):
            found = [labels for each, labels, _ in samples if each == name]
            for label, operator, value in matchers:
                found = [it for it in found if label in it]
                found = [it for it in found if bool(re.fullmatch(value, it[label])) != (operator == "!=")]
            self.assertTrue(found, f"nothing is exported for {name} {matchers}")
            known |= found[0].keys()
        for labels in re.findall(r"\b(?:by|without|on|ignoring) \((.*?)\)", query):
            self.assertLessEqual(set(labels.split(", ")), known, query)

    def test_all_that_the_rules_and_the_dashboard_use_is_exported(self):
        self.start()
        self.start_block_load()
        self.use_s3()
        first = self.samples()
        self.use_s3()
        second = self.samples()
        for rule in RULES:
            self.assert_exported(rule["expr"], second)
        # So the rules are tested on series like the real ones.
        shapes = {(name, frozenset(labels.keys() - TARGET.keys())) for name, labels, _ in second}
        for series in (it["series"] for case in CASES for it in case["input_series"]):
            for name, matchers in selectors(series):
                self.assertIn((name, frozenset({it[0] for it in matchers} - TARGET.keys())), shapes)
        for variable in DASHBOARD["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            self.assert_exported(f"by ({label}) {filled(selector)}", second)
        targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
        for target in targets:
            self.assert_exported(filled(target["expr"]), second)
        self.assert_panels_have_data(targets, first, second)

    def assert_panels_have_data(self, targets, *scrapes):
        """Each query must give promtool a series that has every label in its legend."""
        values = {}
        for name, labels, value in (sample for scrape in scrapes for sample in scrape):
            pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in labels.items())
            values.setdefault(f"{name}{{{pairs}}}", []).append(f"{value:f}")

        def has_data(target):
            query = filled(target["expr"])
            for label in re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")):
                query = f"({query}) unless on ({label}) vector(0)"
            expected = [{"labels": "{}", "value": 1}]
            return {"expr": f"count({query}) > bool 0", "eval_time": "1m", "exp_samples": expected}

        series = [{"series": key, "values": " ".join(each)} for key, each in values.items()]
        case = {"interval": "1m", "input_series": series, "promql_expr_test": list(map(has_data, targets))}
        (path := self.directory / "queries.yml").write_text(yaml.safe_dump({"tests": [case]}))
        promtool("test", "rules", path)
