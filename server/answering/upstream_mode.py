"""What shadow mode and fallback mode have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from turnout.server.answering.background import BackgroundWork
from turnout.server.answering.local import LocalModel
from turnout.server.exchange import Exchange, Reply
from turnout.server.metrics import Metrics
from turnout.server.recording.recorder import Recorder
from turnout.server.upstream.client import Upstream


@dataclass(frozen=True)
class UpstreamMode(ABC):
    """One way to share requests between the local model and an upstream."""

    local: LocalModel
    upstream: Upstream
    background: BackgroundWork
    metrics: Metrics
    recorder: Recorder | None

    @abstractmethod
    async def answer(self, exchange: Exchange) -> Reply: ...
