"""Prometheus metrics, and the same counts for /v1/stats."""

import time
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from turnout.engine import Decider, counters
from turnout.server.exchange import Exchange

MAX_QUESTIONS = 100  # That get a label of their own.
MAX_NAME_CHARS = 80
OTHERS = "(other questions)"
QUESTION_COUNTS = {
    "answered": "Questions that the local model answered.",
    "accepted": "Those that cleared their threshold.",
    "compared": "Questions that both the local model and the upstream answered.",
    "agreed": "Those on which their top answers were the same.",
    "accepted_compared": "Accepted questions that the upstream answered too.",
    "accepted_agreed": "Those on which their top answers were the same.",
}


class Metrics(Collector):
    """Callers choose question names, so only so many get a label of their own. Calibrated ones always do."""

    def __init__(self, decider: Decider) -> None:
        self.decider, self.registry = decider, CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "turnout", "registry": self.registry}
        self._latency = Histogram("request_seconds", "Time to reply.", ["dialect"], buckets=counters.SECONDS, **shared)
        self._failures = Counter("local_failures", "Requests left to the upstream, by cause.", ["cause"], **shared)
        self._upstream_failures = Counter(
            "upstream_failures", "Calls to the upstream that gave no answer, by status or cause.", ["cause"], **shared
        )
        self._records = Counter("records", "Requests written to the recording, or why not.", ["result"], **shared)
        self._created_at = time.time()
        self._before_serving = decider.statistics()  # The histograms leave out the warm-up.
        self._requests = Tally[tuple[str, str, str]]()
        self._questions: dict[str, Tally[str]] = defaultdict(Tally)
        self._repeated_answers = 0  # To requests that came before. The decider never sees those.
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_request(self, exchange: Exchange, status: int, seconds: float) -> None:
        self._requests[exchange.dialect.name, str(status), exchange.source] += 1
        self._latency.labels(exchange.dialect.name).observe(seconds)

    def count_repeated_answers(self, count: int) -> None:
        self._repeated_answers += count

    def count_local_failure(self, cause: str) -> None:
        self._failures.labels(cause).inc()

    def count_upstream_failure(self, cause: str) -> None:
        self._upstream_failures.labels(cause).inc()

    def count_record(self, result: str, count: int) -> None:
        self._records.labels(result).inc(count)

    def count_answers(self, exchange: Exchange) -> None:
        if exchange.call is None or exchange.decision is None:
            return
        for name, answer in exchange.decision.answers.items():
            counts, accepted = self._questions[self._label(name)], bool(answer.get("x_accept"))
            counts["answered"] += 1
            counts["accepted"] += accepted
            if opinion := exchange.opinions.get(name):
                question = exchange.call.request.questions[name]
                agreed = question.agree(question.top_in(answer), question.top_in(opinion))
                counts.update(
                    compared=1, agreed=agreed, accepted_compared=accepted, accepted_agreed=accepted and agreed
                )

    def stats(self) -> dict[str, Any]:
        """Only requests that were answered have a source."""
        by_status, by_source = Tally[str](), Tally[str]()
        for (_, status, source), count in self._requests.items():
            by_status[status] += count
            if status == "200":
                by_source[source] += count
        questions = [
            {"name": name, **{key: int(counts[key]) for key in QUESTION_COUNTS}}
            for name, counts in self._questions.items()
        ]
        return {"by_status": by_status, "by_source": by_source, "questions": questions}

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("turnout_requests", "Requests.", labels=["dialect", "status", "source"])
        for labels, count in self._requests.items():
            requests.add_metric(labels, count)
        yield requests
        yield from self._engine_metrics(self.decider.statistics())
        for key, meaning in QUESTION_COUNTS.items():
            family = CounterMetricFamily(f"turnout_questions_{key}", meaning, labels=["question"])
            for name, counts in self._questions.items():
                family.add_metric([name], counts[key])
            yield family

    def _engine_metrics(self, totals: counters.Statistics) -> Iterator[Metric]:
        queue_s = totals.queue_s - self._before_serving.queue_s
        pass_tokens = totals.pass_tokens - self._before_serving.pass_tokens
        pass_jobs = totals.pass_jobs - self._before_serving.pass_jobs
        yield self._histogram("turnout_queue_seconds", "Time before a request's first pass.", queue_s)
        yield self._histogram("turnout_batch_tokens", "Tokens in a pass.", pass_tokens)
        yield self._histogram("turnout_batch_requests", "Requests in a pass.", pass_jobs)
        yield GaugeMetricFamily("turnout_waiting_requests", "Requests in the engine.", totals.unanswered)
        yield CounterMetricFamily("turnout_computed_tokens", "Tokens that went through the model.", totals.tokens)
        yield CounterMetricFamily("turnout_cache_hit_tokens", "Tokens from the prefix cache.", totals.cached_tokens)
        yield CounterMetricFamily(
            "turnout_cache_hit_results",
            "Questions and option lists that needed no pass.",
            totals.cached_results + self._repeated_answers,
        )

    def _histogram(self, name: str, meaning: str, histogram: counters.Histogram) -> Metric:
        """With the series that prometheus_client's own histograms have. Its buckets count all values up to a bound."""
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family = HistogramMetricFamily(name, meaning, buckets=buckets, sum_value=histogram.total)
        family.add_sample(f"{name}_created", {}, self._created_at)
        return family

    def _label(self, name: str) -> str:
        label = name[:MAX_NAME_CHARS]
        if label in self._questions or len(self._questions) < MAX_QUESTIONS:
            return label
        return label if any(name in served.calibrator.names for served in self.decider.served.values()) else OTHERS
