"""Relays record every frame between real agents, and each choice is recomputed from those alone."""

import asyncio
from collections import Counter, defaultdict
from contextlib import AsyncExitStack

import grpc
import numpy as np
import pytest

from peer.algorithms import selection
from peer.beliefs.gaussian import Gaussian
from peer.protocol.jobs import Select
from peer.runtime.agent import Agent
from peer.runtime.ports import free_addresses
from peer.sim.simulator import Simulation
from peer.wire.baygo_pb2 import Frame
from peer.wire.parcels import decode_parcel
from tests.problems import plan_for, regression_sites

SITES = regression_sites([60, 8, 25, 6, 14, 40, 7, 11], seed=3)
ROUNDS = 8


class WrongChoice(AssertionError):
    pass


async def start_relay(address, target, frames):
    async def relay(requests, context):
        async with grpc.aio.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.stream_stream("/baygo.v1.Neighbour/Link")()
            first = await context.read()
            hello = Frame.FromString(first).hello

            async def pump(source, sink, sender, receiver):
                while isinstance(data := await source.read(), bytes):
                    frames.append((sender, receiver, Frame.FromString(data)))
                    await sink.write(data)

            await call.write(first)
            pumps = [
                asyncio.create_task(pump(context, call, hello.sender, hello.receiver)),
                asyncio.create_task(pump(call, context, hello.receiver, hello.sender)),
            ]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in pumps:
                    task.cancel()
                await asyncio.gather(*pumps, return_exceptions=True)

    methods = {"Link": grpc.stream_stream_rpc_method_handler(relay)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("baygo.v1.Neighbour", methods)]
    )
    server.add_insecure_port(address)
    await server.start()
    return server


async def capture(folder, **options):
    addresses, frames = free_addresses(), []
    members = {name: {"address": next(addresses), "listen": next(addresses)} for name in SITES}
    plan = plan_for(
        SITES, members=members, insecure=True, lockstep=True, rounds=ROUNDS, noise=2, **options
    )
    async with AsyncExitStack() as stack:
        for member in members.values():
            relay = await start_relay(member["address"], member["listen"], frames)
            stack.push_async_callback(relay.stop, None)
        agents = [await stack.enter_async_context(Agent(plan, n, folder / n)) for n in SITES]
        async with asyncio.timeout(120):
            while any(agent.report().phase != "finished" for agent in agents):
                await asyncio.sleep(0.05)
    return {name: member.neighbours for name, member in plan.network.members.items()}, frames


def read_summary(body):
    """Its mean and covariance, with the intercept at zero, and the versions that it holds."""
    arrays = decode_parcel(body, 1 << 20).arrays
    mean, folded = (arrays.get(key, arrays.get(f"belief.{key}")) for key in ("mean", "root"))
    upper = np.zeros((3, 3))
    upper[np.triu_indices(3)] = folded
    to_zero = np.eye(3)
    to_zero[0, 1:] = -arrays.get("belief.centre", np.zeros(2))
    covariance = to_zero @ upper @ upper.T @ to_zero.T
    return to_zero @ mean, covariance, arrays.get("counters")


def kl(own, other):
    precision, gap = np.linalg.inv(other[1]), own[0] - other[0]
    ratio = precision @ own[1]
    return (np.trace(ratio) + gap @ precision @ gap - 3 - np.linalg.slogdet(ratio)[1]) / 2


def check_choice(own, theirs, chosen, passed_over):
    """Returns whether there was more than one neighbour to choose from."""
    own, theirs = read_summary(own), {name: read_summary(body) for name, body in theirs.items()}
    news = {n: kl(own, s) for n, s in theirs.items() if s[2] is None or (s[2] > own[2]).any()}
    overdue = [name for name in news if own[2] is not None and passed_over[name] >= 2 * len(theirs)]
    best = [name for name in news if news[name] >= max(news.values()) - 1e-6]
    if chosen not in (overdue or best or [None]):
        raise WrongChoice(f"followed {chosen} of {news}")
    waited = {name: passed_over[name] + 1 for name in news if name != chosen}
    passed_over.clear()
    passed_over.update(waited)
    return len(news) > 1


def check_wire(graph, frames):
    summaries, choices, open_to = {}, {}, {}
    for sender, receiver, frame in frames:
        assert receiver in graph[sender]
        match frame.WhichOneof("kind"):
            case "summary":
                summaries[sender, receiver, frame.summary.round] = frame.summary.body
            case "subscribe":
                open_to[sender, frame.subscribe.subscription] = receiver
                assert choices.setdefault((sender, frame.subscribe.round), receiver) == receiver
            case "payload":
                assert open_to[receiver, frame.payload.subscription] == sender
    real_choices = 0
    for agent, neighbours in graph.items():
        passed_over = Counter()
        for round in range(1, ROUNDS + 1):
            theirs = {other: summaries[other, agent, round] for other in neighbours}
            own = summaries[agent, neighbours[0], round]
            real_choices += check_choice(own, theirs, choices.get((agent, round)), passed_over)
    assert real_choices >= 15


@pytest.mark.parametrize("algorithm", ["baygo", "baygo-paper"])
async def test_every_payload_comes_from_the_neighbour_with_the_highest_kl(algorithm, tmp_path):
    check_wire(*await capture(tmp_path, algorithm=algorithm))


@pytest.mark.parametrize("algorithm", ["baygo", "baygo-paper"])
@pytest.mark.parametrize("mistake", ["argmin", "reversed", "random"])
async def test_the_check_catches_a_wrong_rule(algorithm, mistake, tmp_path, monkeypatch):
    if mistake == "argmin":
        monkeypatch.setattr(selection, "_worth", lambda offer: -offer.kl)
    if mistake == "reversed":
        forward = Gaussian.kl
        monkeypatch.setattr(Gaussian, "kl", lambda own, other: forward(other, own))
    how = "random" if mistake == "random" else "kl"
    captured = await capture(tmp_path, algorithm=algorithm, selection=how)
    with pytest.raises(WrongChoice):
        check_wire(*captured)


def test_asynchronous_agents_choose_so_too_and_hold_one_subscription_at_a_time(monkeypatch):
    own, held, passed_over, real_choices = {}, {}, defaultdict(Counter), []
    simulation = Simulation(plan_for(SITES, noise=2))

    def tap(sender, receiver, message):
        match type(message).__name__:
            case "Summary":
                own[sender] = message.body
            case "Subscribe":
                assert held.setdefault(sender, message.subscription) == message.subscription
            case "Payload":
                assert held.pop(receiver) == message.subscription

    def checked(name, run):
        def run_and_check(job):
            outcome = run(job)
            if isinstance(job, Select) and job.summaries:
                choice = own[name], job.summaries, outcome.neighbour, passed_over[name]
                real_choices.append(check_choice(*choice))
            return outcome

        return run_and_check

    simulation.tap = tap
    for name, agent in simulation.agents.items():
        monkeypatch.setattr(agent.learner, "run", checked(name, agent.learner.run))
    assert simulation.run().complete
    assert sum(real_choices) >= 10
