"""Whole KV transfers and live migrations between workers, on each backend and under TLS."""

import asyncio
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import grpc
import pytest

from tests.rigs.client import wait_for
from tests.rigs.fake_model import fake_settings, scramble
from tests.rigs.local_cluster import num_staged, on_loop
from twinpool.cluster.config.named_files import check_tls
from twinpool.proto import worker_pb2 as pb
from twinpool.proto.errors import StartupError
from twinpool.proto.settings import Security, Tls, TransferSettings
from twinpool.proto.streams import accept, credentials, dial
from twinpool.proto.worker_pb2_grpc import WorkerStub, add_WorkerServicer_to_server
from twinpool.router import worker_clients
from twinpool.workers.engine.reports import OpenTransfer
from twinpool.workers.kv_transfer.transport import Transport

REQUEST = {"prompt": list(range(200)), "max_tokens": 200, "seed": 1, "ignore_eos": True}
BYTES = "twinpool_kv_transfer_bytes_total"
REFUSAL = "the cluster secret is missing or wrong"
RACES = 500  # a write that races with a refusal hides it only now and then


def start(new_cluster, backend="auto", security=None, names=("P", "D"), staging_bytes=1 << 20):
    security = security or Security("secret")
    cluster, transfer = (
        new_cluster(security=security),
        TransferSettings(backend, staging_bytes=staging_bytes),
    )
    for name in names:
        settings = fake_settings(num_blocks=1024, max_num_batched_tokens=64)
        cluster.add_fake(name, replace(settings, transfer=transfer, security=security), scramble)
    return cluster.publish()


def wait_until_clean(cluster):
    wait_for(
        lambda: cluster.is_clean() and not any(map(num_staged, cluster.staging_buffers.values()))
    )


@pytest.fixture
def expected(new_cluster):
    return start(new_cluster, names=["D"]).complete(**REQUEST)["choices"]


@pytest.mark.parametrize("backend", ["grpc", "shm", "gloo"])
def test_a_transfer_through_a_little_staging_memory_changes_no_token(
    new_cluster, expected, backend
):
    cluster = start(new_cluster, backend, staging_bytes=160)
    assert cluster.complete(**REQUEST)["choices"] == expected
    assert cluster.metric(BYTES, backend=backend) == cluster.metric(BYTES) == 200 * 4
    assert [link["backend"] for link in cluster.status()["links"]] == [backend]
    wait_until_clean(cluster)


@pytest.mark.parametrize("backend", ["grpc", "shm", "gloo"])
def test_clients_that_leave_with_staged_kv_leave_none_behind(new_cluster, expected, backend):
    cluster = start(new_cluster, backend, staging_bytes=160)
    cluster.gates["D"].holds = lambda plan: plan.scatters
    held = [cluster.send_and_hold("/v1/completions", **REQUEST, cache_salt=salt) for salt in "abc"]
    cluster.gates["D"].is_holding.wait(60)
    wait_for(lambda: num_staged(cluster.staging_buffers["D"]) > 1)
    for connection in held:
        connection.close()
    wait_for(lambda: not cluster.status()["requests_in_flight"])
    cluster.gates["D"].open()
    wait_until_clean(cluster)
    assert cluster.complete(**REQUEST)["choices"] == expected
    assert cluster.metric("twinpool_kv_transfer_fallbacks_total") == 0


def test_a_running_sequence_migrates_off_a_draining_worker(new_cluster, expected):
    cluster = start(new_cluster, names=["D1", "D2"])
    cluster.relabel("D2", state="starting")
    cluster.gates["D1"].holds = lambda plan: any(chunk.start == 205 for chunk in plan.chunks)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(cluster.complete, **REQUEST)
        cluster.gates["D1"].is_holding.wait(60)
        cluster.relabel("D2", state="ready")
        cluster.relabel("D1", state="draining")
        wait_for(lambda: cluster.status()["workers"][1]["blocks_held"])
        cluster.gates["D1"].holds = lambda plan: time.sleep(0.01)  # or it ends before it migrates
        cluster.gates["D1"].open()
        assert reply.result()["choices"] == expected
    assert cluster.metric("twinpool_sequences_moved_total") == 1
    assert cluster.metric("twinpool_prompt_tokens_computed_total") == 200
    wait_until_clean(cluster)


def certificate(folder, name):
    cert, key = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    subprocess.run(
        [*command.split(), *subject, "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return Tls(cert, key, cert, name)


def test_under_tls_all_works_and_the_secret_alone_opens_nothing(new_cluster, expected, tmp_path):
    tls = certificate(tmp_path, "twinpool")
    check_tls(tls)
    cluster = start(new_cluster, "grpc", Security("secret", tls))
    assert cluster.complete(**REQUEST)["choices"] == expected
    assert cluster.metric(BYTES) == 200 * 4
    for security, code in [
        (Security("secret"), grpc.StatusCode.UNAVAILABLE),
        (Security("wrong", tls), grpc.StatusCode.UNAUTHENTICATED),
    ]:
        assert on_loop(attach(cluster.address_of("D"), security)) == code


async def attach(address, security):
    async with dial(address, security) as channel:
        return await WorkerStub(channel).Attach(metadata=credentials(security)).code()


def test_a_transfer_to_another_cluster_names_the_secret_as_the_cause(new_cluster):
    address = start(new_cluster, names=["D"]).address_of("D")

    async def refusals():
        reasons = asyncio.Queue()
        events = Mock(on_broken=lambda _, reason: reasons.put_nowait(reason))
        settings = replace(fake_settings(), security=Security("other"))
        transport, seen = Transport(events, Mock(endpoints=[]), settings), set()
        for transfer_id in range(RACES):
            transport.perform(OpenTransfer(transfer_id, address, pb.Offer()))
            seen.add(await reasons.get())
        return seen

    assert on_loop(refusals()) == {REFUSAL}


def test_only_a_channel_that_has_been_accepted_carries_an_offer_at_once():
    async def offers_sent_early():
        was_early = asyncio.Queue()

        async def transfer(messages, context):
            offer = asyncio.ensure_future(anext(messages))
            early, _ = await asyncio.wait([offer], timeout=1)
            await accept(context)
            await offer
            was_early.put_nowait(bool(early))

        server = grpc.aio.server()
        add_WorkerServicer_to_server(Mock(Transfer=transfer), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        transport, seen = Transport(Mock(), Mock(endpoints=[]), fake_settings()), []
        await transport.channels.to(address).channel_ready()  # connected, but not yet accepted
        for transfer_id in range(2):
            transport.perform(OpenTransfer(transfer_id, address, pb.Offer()))
            seen.append(await was_early.get())
        await server.stop(None)
        return seen

    assert on_loop(offers_sent_early()) == [False, True]


def test_a_router_of_another_cluster_logs_the_secret_as_the_cause(new_cluster, caplog, monkeypatch):
    address = start(new_cluster, names=["D"]).address_of("D")
    monkeypatch.setattr(worker_clients, "_RECONNECT_S", 0)

    async def attach_repeatedly():
        ends = asyncio.Queue()
        events = Mock(on_stream_end=ends.put_nowait)
        stream = worker_clients.WorkerStream("R", "stranger", address, Security("other"), events)
        for _ in range(RACES):
            await ends.get()
        stream.close()

    with caplog.at_level("DEBUG", worker_clients.log.name):
        on_loop(attach_repeatedly())
    lines = {line for line in caplog.messages if "stranger" in line}
    assert lines == {f"the stream to stranger ended: {REFUSAL}"}


@pytest.mark.parametrize("wrong", ["server_name", "key_file", "ca_file", "cert_file"])
def test_tls_files_that_could_not_work_are_refused_at_the_start(tmp_path, wrong):
    other = replace(certificate(tmp_path, "other"), cert_file=str(tmp_path / "missing"))
    with pytest.raises(StartupError, match="TLS does not work"):
        check_tls(replace(certificate(tmp_path, "twinpool"), **{wrong: getattr(other, wrong)}))
