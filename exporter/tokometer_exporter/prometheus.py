"""The /metrics view."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import prometheus_client
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.samples import Exemplar, Sample
from prometheus_client.utils import floatToGoString

from .histogram import Histogram
from .metrics import METRICS, Metric, Sources

log = logging.getLogger("tokometer.metrics")


@cache
def bucket_labels(bounds: tuple[float, ...]) -> tuple[str, ...]:
    return tuple(floatToGoString(bound) for bound in (*bounds, float("inf")))


class LedgerCollector(Collector):
    """Reads every declared metric at each scrape. It keeps no figure of its own, and uses no registry."""

    def __init__(self, sources: Sources, metrics: Sequence[Metric] = METRICS) -> None:
        self._sources = sources
        self._metrics = metrics
        self._reported: set[str] = set()  # the metrics whose sensors have failed, which is logged once

    def render(self, accept: str = "") -> tuple[bytes, str]:
        """The page and its content type: OpenMetrics, with exemplars, if the scraper accepts it."""
        encode, content_type = choose_encoder(accept)
        return encode(self), content_type

    def collect(self) -> Iterator[prometheus_client.Metric]:
        for meter in (*self._sources.processes.values(), *self._sources.engines.values()):
            meter.refresh()
        for metric in self._metrics:
            try:
                family = self._family(metric)
            except (OSError, ValueError) as error:  # a sensor that fails must not fail the scrape
                if metric.name not in self._reported:
                    self._reported.add(metric.name)
                    log.warning("Cannot read %s: %s", metric.full_name, error)
                continue
            if family.samples:
                yield family

    def _family(self, metric: Metric) -> prometheus_client.Metric:
        family = prometheus_client.Metric(metric.full_name.removesuffix("_total"), metric.help, metric.kind)
        for label_values, value in metric.read(self._sources):
            labels = dict(zip(metric.labels, label_values, strict=True))
            if isinstance(value, Histogram):
                self._add_histogram(family, labels, value)
            else:
                family.add_sample(metric.full_name, labels, float(value))
        return family

    def _add_histogram(
        self, family: prometheus_client.Metric, labels: dict[str, str], value: Histogram
    ) -> None:
        name = f"{family.name}_bucket"
        offset = self._sources.ledger.unix_offset
        buckets = zip(bucket_labels(value.bounds), accumulate(value.counts), value.examples, strict=True)
        for bound, count, example in buckets:
            exemplar = example and Exemplar(example.labels, example.value, round(example.at + offset, 3))
            family.samples.append(Sample(name, labels | {"le": bound}, count, None, exemplar))
        family.add_sample(f"{family.name}_count", labels, sum(value.counts))
        family.add_sample(f"{family.name}_sum", labels, value.sum)
