"""The metrics that a server offers."""

from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics
from prometheus_client.parser import text_string_to_metric_families as parse_text

from tokometer_exporter.metrics import METRICS

OPENMETRICS = {"Accept": "application/openmetrics-text; version=1.0.0"}
# Queries select by the values of these labels.
FIXED_LABELS = ("le", "outcome", "result", "objective", "process", "route")


def scraped(server):
    for family in parse_text(server.http.get("/metrics").text):
        for sample in family.samples:
            yield f"{sample.name} {family.type}"
            for label, value in sample.labels.items():
                yield f"{sample.name} label {label}" + (f"={value}" if label in FIXED_LABELS else "")
    for family in parse_openmetrics(server.http.get("/metrics", headers=OPENMETRICS).text):
        for sample in family.samples:
            if sample.exemplar:
                yield from (f"{sample.name} exemplar {label}" for label in sample.exemplar.labels)


def of_sensors():
    """A server shows these only if its machine has the sensor."""
    for metric in METRICS:
        if metric.full_name.startswith(("tokometer_gpu_", "tokometer_cpu_energy_")):
            yield f"{metric.full_name} {metric.kind}"
            yield from (f"{metric.full_name} label {label}" for label in metric.labels)
