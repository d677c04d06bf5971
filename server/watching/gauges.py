"""Drift and suspensions, for Prometheus."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from turnout.server.profiles import Profile
from turnout.server.watching.drift import Sign
from turnout.server.watching.watch import Watch

GAUGES = {
    "recent_accepted_ratio": "The share of recent answers that cleared their threshold.",
    "recent_unfamiliar_ratio": "The share of recent answers whose state was unfamiliar.",
    "recent_disagreed_ratio": "The share of recent audits in which the upstream disagreed.",
    "allowed_disagreed_ratio": "The most that the promise allows of that.",
    "promise_broken": "1 while audits have sent the question back to the upstream.",
}


class DriftGauges(Collector):
    """For each calibrated question of the deciders that are served now. A share of nothing has no sample."""

    def __init__(self, watch: Watch, served_profiles: Callable[[], Iterable[Profile]]) -> None:
        self._watch, self._served_profiles = watch, served_profiles

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "question"]
        gauges = {name: GaugeMetricFamily(f"turnout_{name}", text, labels=labels) for name, text in GAUGES.items()}
        signs = GaugeMetricFamily("turnout_drift", "1 while this sign of drift shows.", labels=[*labels, "sign"])
        for profile in self._served_profiles():
            for question, promises in profile.promises.items():
                watch, named = self._watch.snapshot(profile.key, question), [profile.name, question]
                allowed = watch.upstream_errors.allowed_in_all(promises)
                drift = watch.evidence.windows.drift(allowed)
                shares = {"accepted": drift.accepted, "unfamiliar": drift.unfamiliar, "disagreed": drift.disagreed}
                for name, share in shares.items():
                    if share.total:
                        gauges[f"recent_{name}_ratio"].add_metric(named, share.rate)
                gauges["allowed_disagreed_ratio"].add_metric(named, allowed)
                gauges["promise_broken"].add_metric(named, watch.is_suspended)
                for sign in Sign:
                    signs.add_metric([*named, sign.value], sign in drift.signs)
        yield from gauges.values()
        yield signs
