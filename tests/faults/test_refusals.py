"""Who is kept out, and what each is told."""

import shutil
import stat
from dataclasses import replace

import grpc
import pytest

from peer.errors import BaygoError
from peer.membership.authority import Authority, issue_network
from peer.membership.credentials import Credentials, Identity, Role
from peer.runtime.client import Client
from peer.runtime.peer_connections import SERVICE
from peer.runtime.transport import explain, open_channel, open_server
from peer.wire import baygo_pb2
from peer.wire.baygo_pb2_grpc import SiteStub


async def refusal(cluster, name, to, **how):
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        async with cluster.mock(name, to, **how):
            pass
    assert cluster[to].report().rounds == 0
    assert all(each.state != "up" for each in cluster[to].report().neighbours.values())
    return explain(refused.value, how.get("credentials") or cluster.credentials(name))


def expired(cluster, name):
    """As an agent holds it that was started while it was valid."""
    held, identity = cluster.credentials(name), Identity(Role.AGENT, name)
    Authority(folder := cluster.folder / "credentials").issue(identity, days=-1)
    certificate, key = (path.read_bytes() for path in identity.files(folder))
    return replace(held, certificate=certificate, key=key)


async def test_plaintext_is_refused_and_both_ends_say_so(cluster_of):
    cluster = cluster_of([9, 9])
    await cluster.start("s0")
    await cluster.start("s1", insecure=True)
    await cluster.problem("s0", "s1", "it is in plaintext, and this end needs TLS")
    await cluster.problem("s1", "s0", "it probably needs TLS, and this end is in plaintext")
    assert cluster["s0"].report().missing == ("s1",)


async def test_another_networks_agent_is_refused(cluster_of, tmp_path):
    cluster = cluster_of([9, 9])
    issue_network(tmp_path / "foreign", ["s1"])
    await cluster.start("s0")
    # It trusts our authority, so only our end can object.
    foreign = Credentials.load(tmp_path / "foreign", Identity(Role.AGENT, "s1"))
    trusting = replace(foreign, authority=cluster.credentials("s0").authority)
    assert "as another network's" in await refusal(cluster, "s1", "s0", credentials=trusting)

    await cluster.start("s1", credentials=tmp_path / "foreign")
    for one, other in (("s0", "s1"), ("s1", "s0")):
        await cluster.problem(one, other, "not issued by this network's authority")


async def test_an_expired_certificate_is_refused_at_either_end(cluster_of):
    cluster = cluster_of([9, 9])
    await cluster.start("s0")
    stale = expired(cluster, "s1")
    assert "refuses our certificate as expired" in await refusal(
        cluster, "s1", "s0", credentials=stale
    )
    server = open_server(cluster.network.members["s1"].address, stale)
    await server.start()
    await cluster.problem("s0", "s1", "its certificate has expired")
    await server.stop(None)
    with pytest.raises(BaygoError, match=r"expired on .*`baygo member add` renews it"):
        await cluster.start("s1")


async def test_a_certificate_near_its_end_is_announced(cluster_of):
    cluster = cluster_of([9])
    Authority(cluster.folder / "credentials").issue(Identity(Role.AGENT, "s0"), days=5)
    await cluster.start()
    assert any("certificate of s0 is valid until" in each for each in cluster["s0"].report().notes)


@pytest.mark.parametrize("holder", ["s2", Role.OPERATOR, Role.PREDICTOR])
async def test_nobody_can_link_under_anothers_id(cluster_of, holder):
    cluster = cluster_of()
    await cluster.start("s0")
    told = await refusal(cluster, "s1", "s0", credentials=cluster.credentials(holder))
    assert "claims to be 's1', but has the certificate of" in told and told.endswith(holder)


async def test_nobody_can_answer_under_anothers_id(cluster_of):
    cluster = cluster_of()
    await cluster.start("s0")
    await cluster.start(
        "s2", members=cluster.member("s2", listen=cluster.network.members["s1"].address)
    )
    await cluster.problem("s0", "s1", "the certificate there is another member's")


@pytest.mark.parametrize(
    ("name", "hello", "words"),
    [
        ("s2", {}, "s2 is not a neighbour of s0"),
        ("s1", {"protocol": 9}, "s1 speaks protocol 9"),
        ("s1", {"protocol": 1}, "s1 speaks protocol 1 and s0 protocol 2. Upgrade BayGO"),
        ("s1", {"receiver": "s2\n\x1b[2J"}, "expected s2??[2J at this address, and found s0"),
        ("s1", {"specification": "[[["}, "the specification cannot be read"),
        ("s1", {"specification": '{"\\ud800": 1}'}, "set up differently"),
    ],
)
async def test_a_member_is_told_what_is_wrong_with_its_hello(cluster_of, name, hello, words):
    cluster = cluster_of(graph="line")
    await cluster.start("s0")
    assert words in await refusal(cluster, name, "s0", **hello)


async def test_the_bare_refusal_of_an_agent_of_protocol_1_is_given_its_remedy(cluster_of):
    async def refuse(requests, context):
        await context.read()
        words = "s1 speaks protocol 2 and s0 protocol 1"
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, words)

    cluster = cluster_of([9, 9])
    server = open_server(cluster.network.members["s0"].address, cluster.credentials("s0"))
    methods = {"Link": grpc.stream_stream_rpc_method_handler(refuse)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    await server.start()
    try:
        await cluster.start("s1")
        with pytest.raises(BaygoError, match=r"s0 protocol 1\. Upgrade BayGO"):
            await cluster["s1"].serve_forever()
    finally:
        await server.stop(None)


async def test_an_agent_of_another_run_stops_and_is_named_even_if_it_cannot_be_dialled(cluster_of):
    cluster = cluster_of([9, 9], members={"s1": {"address": None}})
    await cluster.start("s0")
    await cluster.start("s1", name="another")
    with pytest.raises(BaygoError, match="network is 'another' at s1 but 'baygo' at s0"):
        await cluster["s1"].serve_forever()
    await cluster.problem("s0", "s1", "set up differently")


async def test_of_two_agents_under_one_id_the_later_keeps_the_link(cluster_of):
    cluster = cluster_of([9, 9], members={"s1": {"address": None}})
    await cluster.start()
    await cluster.settled()
    async with cluster.agent("s1", state="twin") as twin:
        await cluster.problem("s1", "s0", "two agents run as s1")
        assert twin.report().neighbours["s0"].state == "up"


@pytest.mark.parametrize(
    ("holder", "allowed"),
    [
        (Role.OPERATOR, {"Status", "Predict", "AddRows"}),
        (Role.PREDICTOR, {"Predict"}),
        ("s1", set()),
    ],
)
async def test_each_role_makes_only_its_own_calls(cluster_of, holder, allowed):
    cluster = cluster_of([9, 9])
    await cluster.start("s0")
    await cluster.settled("s0")
    table, answered = baygo_pb2.Table(csv="x0,x1,y\n1,2,3\n"), set()
    requests = {
        "Status": baygo_pb2.StatusRequest(),
        "Predict": baygo_pb2.PredictRequest(table=table),
        "AddRows": baygo_pb2.AddRowsRequest(table=table),
    } | ({} if holder == Role.OPERATOR else {"Withdraw": baygo_pb2.WithdrawRequest()})
    address = cluster.network.members["s0"].address
    async with open_channel(address, "s0", cluster.credentials(holder)) as channel:
        for method, request in requests.items():
            try:
                await getattr(SiteStub(channel), method)(request)
                answered.add(method)
            except grpc.aio.AioRpcError as error:
                assert error.code() is grpc.StatusCode.PERMISSION_DENIED
    assert answered == allowed


async def test_a_client_in_plaintext_is_told_why(cluster_of):
    cluster = cluster_of([9])
    await cluster.start()
    with pytest.raises(BaygoError, match="probably needs TLS"):
        await Client(cluster.network.model_copy(update={"insecure": True}), "s0").status()
    assert cluster["s0"].report().metrics.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (None, "agent-a.key", "cannot read the credential"),
        (None, "authority.crt", "only --insecure runs without them"),
        ("ours/agent-b.crt", "agent-a.crt", "is the certificate of agent b, not of agent a"),
        ("ours/operator.crt", "agent-a.crt", "is the certificate of operator"),
        ("ours/authority.crt", "agent-a.crt", "is the certificate of no member"),
        ("ours/agent-b.key", "agent-a.key", "is not the key of"),
        ("ours/agent-a.crt", "agent-a.key", "are damaged"),
        ("theirs/agent-a.crt", "agent-a.crt", "was not issued by this network's"),
    ],
)
def test_missing_or_mixed_up_credentials_fail_closed(tmp_path, source, target, words):
    for folder in ("ours", "theirs"):
        issue_network(tmp_path / folder, ["a", "b"])
    (tmp_path / "ours" / target).unlink()
    if source:
        shutil.copy(tmp_path / source, tmp_path / "ours" / target)
    with pytest.raises(BaygoError, match=words):
        Credentials.load(tmp_path / "ours", Identity(Role.AGENT, "a"))


def test_keys_are_private_and_stay_in_their_folder(tmp_path):
    issue_network(tmp_path / "keys", ["a", "../b"])
    keys = list(tmp_path.rglob("*.key"))
    assert len(keys) == 5 and {key.parent for key in keys} == {tmp_path / "keys"}
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}


def test_an_authority_with_the_wrong_key_issues_nothing(tmp_path):
    issue_network(tmp_path, ["a"])
    shutil.copy(tmp_path / "agent-a.key", tmp_path / "authority.key")
    with pytest.raises(BaygoError, match="is not the key of"):
        Authority(tmp_path)
