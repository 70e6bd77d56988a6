"""An agent's Prometheus metrics. Each agent has a registry of its own."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from math import nan
from zlib import crc32

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from peer.errors import BaygoError
from peer.membership.members import split_address
from peer.protocol.neighbour import Liveness
from peer.runtime.connection import Traffic
from peer.study.reports import AgentReport, NeighbourReport
from peer.study.study import FOUNDING

# More would swamp a dashboard; `baygo status` has them all.
_MOST_COEFFICIENTS = 50
_KINDS = ("hello", "summary", "heartbeat", "subscribe", "payload", "unsubscribe", "gossip")
_STEP_BUCKETS = (0.0001, 0.001, 0.01, 0.1, 0.3, 1, 3, 10, 60, 600)

Samples = Iterable[tuple[tuple[str, ...], float | None]]


@dataclass(frozen=True)
class Readings:
    reports: Mapping[str, AgentReport]  # by study
    neighbours: Mapping[str, NeighbourReport]  # of the links, or of the founding study
    traffic: Mapping[str, Traffic]
    members: int
    refusals: int
    failed_saves: int
    certificate_expires: float | None
    tasks: int
    predicted: Mapping[str, Mapping[str, int]]  # rows, by study: familiar and unfamiliar


class Metrics:
    def __init__(self, agent: str, readings: Callable[[], Readings]) -> None:
        self._agent = agent
        self._readings = readings
        self._started = time.time()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._steps = Histogram(
            "baygo_step_seconds",
            "Time that a step took: learn (combine, adapt, publish), select, serve or save.",
            ["agent", "step"],
            buckets=_STEP_BUCKETS,
            registry=self._registry,
        )
        self._of_step = cache(partial(self._steps.labels, agent))

    def observe(self, step: str, seconds: float) -> None:
        self._of_step(step).observe(seconds)

    def serve(self, address: str | None) -> tuple[str, Callable[[], None]]:
        """On a free loopback port if there is no address. Returns the URL, and how to stop."""
        host, port = split_address(address) if address else ("127.0.0.1", 0)
        try:
            server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            raise BaygoError(f"cannot serve metrics on {address}: {error.strerror}") from None

        def stop() -> None:
            # Wakes the server's thread, which otherwise looks up only twice a second.
            with suppress(OSError):
                server.socket.shutdown(socket.SHUT_RDWR)
            server.shutdown()
            server.server_close()

        return f"http://{address or f'{host}:{server.server_port}'}/metrics", stop

    def collect(self) -> Iterator[Metric]:
        now = self._readings()
        started = "start_timestamp_seconds", "When this agent started.", self._started
        for name, meaning, value in (started, *_of_agent(now)):
            yield self._family(name, meaning, (), [((), value)])
        for name, meaning, labels, samples in _of_links(now):
            yield self._family(name, meaning, labels, samples)
        families: dict[str, Metric] = {}
        for study, report in now.reports.items():
            plain = ((name, text, (), [((), value)]) for name, text, value in _of_study(report))
            kinds = [((kind,), rows) for kind, rows in now.predicted[study].items()]
            predicted = "predicted_rows_total", "Rows predicted, by novelty.", ("kind",), kinds
            labelled = *plain, *_of_neighbours(report), *_of_model(report), predicted
            for name, meaning, labels, samples in labelled:
                own = (((study, *values), value) for values, value in samples)
                family = self._family(name, meaning, ("study", *labels), own)
                if families.setdefault(name, family) is not family:
                    families[name].samples += family.samples
        yield from families.values()

    def _family(self, name: str, meaning: str, labels: tuple[str, ...], samples: Samples) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"baygo_{name}", meaning, labels=("agent", *labels))
        for values, value in samples:
            family.add_metric((self._agent, *values), nan if value is None else value)
        return family


def _of_agent(now: Readings) -> Iterator[tuple[str, str, float | None]]:
    yield "members", "Members in this agent's network file.", now.members
    yield "refused_links_total", "Callers that were refused a link.", now.refusals
    yield "failed_saves_total", "Checkpoints that could not be written.", now.failed_saves
    yield "tasks", "Asyncio tasks in the agent's event loop.", now.tasks
    if now.certificate_expires is not None:
        meaning = "When this agent's certificate expires."
        yield "certificate_expiry_timestamp_seconds", meaning, now.certificate_expires


def _of_study(report: AgentReport) -> Iterator[tuple[str, str, float | None]]:
    yield "rounds_total", "Rounds completed.", report.rounds
    yield "rows", "Rows of this site that are in use.", report.rows
    yield "rows_left_out", "Rows of this site that are not in use.", sum(report.left_out.values())
    yield "missing_members", "Members whose data has not reached this agent.", len(report.missing)
    yield "pending", "1 while local work remains.", report.pending
    yield "problems", "Reasons why rows of this site do not count.", len(report.problems)
    yield "stream_stalled", "1 while its file cannot be read further.", report.stalled
    busy = report.phase not in ("idle", "finished")
    yield "busy", "1 while it computes, saves or awaits a payload.", busy
    if report.agreement:
        meaning = "Equal on agents that hold the same records."
        yield "posterior_checksum", meaning, crc32(report.agreement.encode())


def _each(holders: Mapping[str, object], field: str) -> Samples:
    return [((name,), getattr(holder, field)) for name, holder in holders.items()]


def _of_neighbours(report: AgentReport) -> Iterator[tuple[str, str, tuple[str, ...], Samples]]:
    by, seen = ("neighbour",), report.neighbours
    followed = [((name,), name == report.following) for name in seen]
    yield "following", "1 for the neighbour followed now.", by, followed
    yield "kl_nats", "KL(own || neighbour) when it last had news.", by, _each(seen, "kl")
    yield "selections_total", "Subscriptions opened.", by, _each(seen, "selections")
    yield "stalls_total", "Subscriptions dropped as stalled.", by, _each(seen, "stalls")


def _of_links(now: Readings) -> Iterator[tuple[str, str, tuple[str, ...], Samples]]:
    """All studies share a link."""
    by, seen = ("neighbour",), now.neighbours
    traffic = {name: now.traffic[name] for name in seen}
    states = [((n, state.value), seen[n].state == state) for n in seen for state in Liveness]
    yield "neighbour_state", "1 for the neighbour's state.", (*by, "state"), states
    added = (each.neighbours for study, each in now.reports.items() if study != FOUNDING)
    everywhere = [seen, *added]
    rejected = [((n,), sum(each[n].rejected for each in everywhere if n in each)) for n in seen]
    yield "rejected_total", "Messages dropped as invalid.", by, rejected
    yield "links_total", "Links opened.", by, _each(traffic, "links")
    waits = _each(traffic, "subscription_seconds")
    yield "subscription_seconds", "Time from the last request to its payload.", by, waits
    for way in ("sent", "received"):
        counts = [((n, kind), getattr(traffic[n], way)[kind]) for n in traffic for kind in _KINDS]
        yield f"{way}_bytes_total", f"Bytes {way}, before TLS and HTTP/2.", (*by, "kind"), counts


def _of_model(report: AgentReport) -> Iterator[tuple[str, str, tuple[str, ...], Samples]]:
    shown = list(report.coefficients.items())[:_MOST_COEFFICIENTS]
    for part in ("mean", "sd"):
        samples = [((name,), each[part]) for name, each in shown]
        meaning = f"Posterior {part} of a coefficient."
        yield f"coefficient_{part}", meaning, ("coefficient",), samples
    quality = [((name,), value) for name, value in report.quality.items()]
    yield "model_quality", "The model's own measures of its fit.", ("measure",), quality
