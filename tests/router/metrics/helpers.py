"""Reading metrics and JSON logs."""

import json

from prometheus_client.parser import text_string_to_metric_families

# Flags for Chromium.
QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")


class Metrics:
    def __init__(self, text):
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    @classmethod
    def of(cls, server):
        with server.open("/metrics") as response:
            return cls(response.read().decode())

    def __call__(self, name, **labels):
        """The sum of the series that have these labels. There must be one at least."""
        name = name if ":" in name else f"pdserve_{name}"
        values = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"no series is {name}{labels}"
        return sum(values)


def json_lines(log):
    return [json.loads(line) for line in log.splitlines(keepends=True) if line[0] == "{" and line[-1] == "\n"]
