"""Live agents as their operators and other programs meet them."""

import asyncio
import json
import re
import shlex
import shutil
import socket
import ssl
import tarfile
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import peer
from peer.cli import status as status_command
from peer.membership.authority import Authority
from peer.membership.credentials import ANY_AGENT, Credentials, Identity, Role
from peer.provision.folder import add_member
from peer.runtime.transport import open_channel
from peer.study.files import read_network
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import SiteStub
from tests.faults.cluster import scrape, until
from tests.ports import on_free_ports

ROOT, NETWORK = Path(__file__).parents[2], Path("net/network.toml")


def patients(count, seed=0):
    random = np.random.default_rng(seed)
    age, dose = random.normal(60, 9, count), random.normal(3, 1, count)
    return pd.DataFrame({"age": age, "dose": dose, "y": 2 * dose + random.normal(size=count)})


@pytest.fixture
def init(command):
    def make(*options, change=lambda rows: rows):
        for seed, name in enumerate("ab"):
            change(patients(100, seed)).to_csv(f"{name}.csv", index=False)
        command("init", "net", "a.csv", "b.csv", "--target", "y", *options)
        on_free_ports(NETWORK)

    return make


async def status(*options, path=NETWORK):
    arguments = status_command.command, [str(path), *options]
    return await asyncio.to_thread(CliRunner().invoke, *arguments, catch_exceptions=False)


async def settle(*agents):
    first, *_ = await asyncio.wait_for(asyncio.gather(*(each.settled() for each in agents)), 120)
    return first


def predictor(*options):
    network = read_network(NETWORK)
    credentials = Credentials.load(network.credentials, Identity(Role.PREDICTOR))
    return open_channel(network.members["a"].address, "a", credentials, *options)


def request(csv):
    return messages.PredictRequest(table=messages.Table(csv=csv))


async def test_status_is_healthy_on_a_stream_for_the_operator_and_for_a_site(init):
    init()
    shutil.copytree("net", "site", ignore=shutil.ignore_patterns("*or.*", "*-b.*", "authority.key"))

    async def feed():
        for seed in range(2, 10**6):
            await b.add_rows(patients(20, seed))
            await asyncio.sleep(0.01)

    async with peer.serve(NETWORK, "a") as a:
        async with peer.serve(NETWORK, "b") as b:
            await settle(a, b)
            feeding = asyncio.create_task(feed())
            whole, own = await status("--json"), await status("--json", path="site")
            feeding.cancel()
            assert (whole.exit_code, own.exit_code) == (0, 0), whole.output + own.output
            assert json.loads(whole.stdout)["complete"]
            assert json.loads(own.stdout)["not_asked"] == ["b"]
        await until(lambda: a.report().neighbours["b"].state != "up")
        alone = await status(path="site")
        assert alone.exit_code == 1 and "a has no link to b" in alone.stdout


async def test_a_stalled_stream_is_complete_nowhere(init):
    init("--follow")
    async with peer.serve(NETWORK, "a") as a, peer.serve(NETWORK, "b") as b:
        assert (await settle(a, b)).complete
        with open("a.csv", "a") as file:
            file.write("1,oops,3\n" + patients(50).to_csv(index=False, header=False))
        await until(lambda: a.report().stalled)
        told, result = await status(), await settle(a)
        metrics = await scrape(a.report().metrics)
    assert told.exit_code == 1 and "oops" in told.stdout
    assert told.stdout.endswith("Not complete.\n")
    assert metrics["baygo_stream_stalled", None, None] == metrics["baygo_problems", None, None] == 1
    result.save("kept.safetensors")
    for each in (result, peer.load("kept.safetensors")):
        assert not each.complete and "oops" in repr(each)


async def test_status_names_the_class_and_the_agents_with_an_old_list_of_members(init, command):
    init(change=lambda rows: rows.assign(y=np.where(rows.y > 6, "yes", "no")))
    shutil.copytree("net", "new")
    async with peer.serve(NETWORK, "a") as a, peer.serve(NETWORK, "b") as b:
        await settle(a, b)
        add_member(Path("new/network.toml"), "c", {"neighbours": "a"}, None)  # and tells no agent
        told = await status(path="new")
    assert told.exit_code == 1 and "The list of members at a, b lacks c" in told.stdout
    assert "Version 2 of the list of members is not known to have reached a, b, c" in told.stdout
    assert re.findall(r"\d/\d", told.stdout) == ["2/3", "2/3"]
    assert 'y = "yes", against the reference "no"' in told.stdout


async def test_a_member_that_has_yet_to_start_is_down_and_has_no_old_list(init):
    init()
    async with peer.serve(NETWORK, "a"):
        told = await status()
    assert told.exit_code == 1 and "Down: " in told.stdout
    assert "list of members" not in told.stdout


async def test_a_burst_a_long_reply_and_a_long_error_all_arrive(init):
    name = "дозировка" * 500
    init(change=lambda rows: rows.rename(columns={"dose": name}))
    async with (
        peer.serve(NETWORK, "a") as a,
        predictor(("grpc.max_receive_message_length", 1 << 30)) as channel,
    ):
        await until(lambda: a.report().rows)
        predict, header = SiteStub(channel).Predict, f"age,{name}\n"
        burst = await asyncio.gather(*(predict(request(f"{header}60,{n}")) for n in range(100)))
        assert np.diff([each.mean[0] for each in burst]) == pytest.approx(2, abs=0.3)
        assert (await predict(request(header + "60,3\n" * 140_000))).ByteSize() > 4 << 20
        for table in ("age\n60\n", f"{header}60,{'много' * 900}\n"):
            with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)INVALID_ARGUMENT.*дозировка"):
                await predict(request(table))


async def test_a_name_that_only_the_system_resolves_is_dialled(init, monkeypatch):
    init()
    look_up = socket.getaddrinfo

    def resolver(host, *more, **options):
        if host == "gone.local":
            raise socket.gaierror
        # Nothing listens at the first address, as when a name has one of each family.
        hosts = ["::1", "127.0.0.1"] if host == "pi.local" else [host]
        return [each for one in hosts for each in look_up(one, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    listed = r'address = "127.0.0.1:(\d+)"', r'address = "pi.local:\1"\nlisten = "127.0.0.1:\1"'
    NETWORK.write_text(re.sub(*listed, NETWORK.read_text()))
    (other := NETWORK.with_name("other.toml")).write_text(
        NETWORK.read_text().replace("pi.", "gone.")
    )
    async with peer.serve(NETWORK, "a") as a, peer.serve(NETWORK, "b") as b:
        await settle(a, b)
        assert (await status()).exit_code == 0
        assert "its name does not resolve" in (await status(path=other)).stdout


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
async def test_the_documented_grpcurl_line_predicts(init):
    init()
    (line,) = re.findall(r"(?s)```sh\n(grpcurl .*?)```", (ROOT / "docs/predict.md").read_text())
    address = read_network(NETWORK).members["a"].address
    words = shlex.split(line.replace("\\\n", "").replace("north.example.org:7701", address))
    assert address in words
    async with peer.serve(NETWORK, "a") as a, peer.serve(NETWORK, "b") as b:
        await settle(a, b)
        process = await asyncio.create_subprocess_exec(*words, cwd="net", stdout=-1)
        reply = json.loads((await process.communicate())[0])
    rows = pd.concat([patients(100, 0), patients(100, 1)]).assign(one=1)
    fitted = np.linalg.lstsq(rows[["one", "age", "dose"]], rows.y)[0]
    assert reply["mean"] == pytest.approx([fitted @ [1, 61, 2.5]])


def shake_hands_strictly(folder, agent):
    """Both ends verify as Python's default context does from 3.13 on."""
    ends, pipes = [], (ssl.MemoryBIO(), ssl.MemoryBIO())
    for purpose, holder, name in (
        (ssl.Purpose.SERVER_AUTH, Identity(Role.PREDICTOR), ANY_AGENT),
        (ssl.Purpose.CLIENT_AUTH, Identity(Role.AGENT, agent), None),
    ):
        context = ssl.create_default_context(purpose, cafile=folder / "authority.crt")
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_cert_chain(*holder.files(folder))
        ends.append(context.wrap_bio(*(pipes := pipes[::-1]), name is None, name))
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert all(end.getpeercert()["subjectAltName"] for end in ends)


def test_new_certificates_pass_a_strict_check(init):
    init()
    shake_hands_strictly(Path("net/credentials"), "a")


async def test_released_certificates_mix_with_new_ones_and_can_be_made_strict(init, command):
    init()
    with tarfile.open(ROOT / "tests/stored/format-1.tar.gz") as archive:
        archive.extractall("stored", filter="data")
    released = Path("stored/networks/linear")
    shutil.rmtree("net/credentials")
    shutil.copytree(released / "credentials", "net/credentials")
    Authority(Path("net/credentials")).issue(Identity(Role.AGENT, "a"))
    Path(NETWORK).write_text(re.sub("signed_list = .*", "", Path(NETWORK).read_text()))
    with pytest.raises(ssl.SSLCertVerificationError, match="Key Identifier"):
        shake_hands_strictly(Path("net/credentials"), "a")

    command("member", "add", NETWORK, "b")
    shutil.copytree("net", "old")
    command("member", "authority", NETWORK)
    command("member", "client", NETWORK, "predictor")
    shake_hands_strictly(Path("net/credentials"), "b")
    # One has the released authority.crt and one the renewed. The operator's is as released.
    async with peer.serve("old", "a") as a, peer.serve(NETWORK, "b") as b:
        await settle(a, b)
        assert (await status()).exit_code == (await status(path="old")).exit_code == 0
