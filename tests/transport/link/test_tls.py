"""TLS between real processes, with certificates from openssl. The conformance suite runs under it too."""

import json
import logging
import re
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import anyio
import pytest
import torch

import transport
from rl_bridge import blocking
from tests import ROOT
from tests.etcd import Certificates
from tests.rl_bridge.actors import Cluster, blank, everyone
from tests.rl_bridge.tools.test_doctor import doctor
from tests.transport import samples
from tests.transport.local import MIB, channel, full, still_serves
from tests.transport.wires import damaged, flip, proxy, raises
from transport import AuthError
from transport._link import registry, sockets, tls

pytestmark = pytest.mark.anyio
CERT, KEY, CA = "RL_BRIDGE_TLS_CERT", "RL_BRIDGE_TLS_KEY", "RL_BRIDGE_TLS_CA"
OFF = dict.fromkeys([CERT, KEY, CA], "")


@pytest.fixture(scope="module")
def files(certificates, tmp_path_factory):
    """A folder with the job's certificates, spoiled ones, and those of another job in `other`."""
    folder = tmp_path_factory.mktemp("spoiled")
    shutil.copytree(Path(certificates.ca).parent, folder, dirs_exist_ok=True)
    (folder / "other").mkdir()
    Certificates(folder / "other")
    (folder / "both.pem").write_text((folder / "ca.pem").read_text() + (folder / "other/ca.pem").read_text())
    (folder / "index").touch()
    (folder / "ca.cnf").write_text("[job]\ndatabase=index\nserial=serial\npolicy=any\n[any]\nCN=optional\n")
    for command in (
        "req -new -key key.pem -subj /CN=old -out old.csr",
        "ca -batch -config ca.cnf -name job -cert ca.pem -keyfile ca.key -md sha256 -rand_serial -outdir ."
        " -startdate 200101000000Z -enddate 200102000000Z -in old.csr -out expired.pem",
        "req -x509 -key key.pem -subj /CN=server -CA ca.pem -CAkey ca.key"
        " -addext extendedKeyUsage=serverAuth -out server.pem",
        "pkey -in key.pem -aes256 -passout pass:secret -out locked.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def settings(files, cert="cert.pem", key="key.pem", ca="ca.pem"):
    return {variable: name and str(files / name) for variable, name in {CERT: cert, KEY: key, CA: ca}.items()}


@pytest.fixture
def use(monkeypatch):
    return lambda env: [monkeypatch.setenv(*pair) for pair in env.items()]


def _listen(parent):
    """Tells its address, each refusal that it logs, and each message."""

    async def main():
        async with transport.listen(token="job") as listener:
            parent.send(listener.address)
            while True:
                async with await listener.accept() as receiver:
                    async for message in receiver:
                        parent.send(
                            (message.meta, {k: t.numpy().tobytes() for k, t in message.tensors.items()})
                        )

    logging.getLogger("transport").addFilter(lambda record: parent.send(record.getMessage()))
    anyio.run(main)


async def delivers(listener, address):
    async with transport.connect(address, token="job", backend="tcp") as sender:
        await sender.send({"w": full(2, 7)}, meta="hello")
    assert listener.recv() == ("hello", {"w": b"\7\7"})


@pytest.mark.parametrize(
    ("wrong", "match"),
    [
        ({"key": ""}, f"set {KEY} too"),
        ({"cert": "", "ca": ""}, f"set {CERT} and {CA} too"),
        ({"cert": "absent.pem"}, f"cannot read {CERT}=.*absent.pem: No such file"),
        ({"ca": "other"}, f"cannot read {CA}=.*Is a directory"),
        ({"ca": "key.pem"}, f"{CA}=.* holds no PEM certificate"),
        ({"key": "other/key.pem"}, "not a PEM certificate and its key"),
        ({"key": "locked.pem"}, f"{KEY}=.*locked.pem is encrypted"),
        ({"cert": "expired.pem"}, "expired.pem is not valid .* has expired"),
        ({"ca": "other/ca.pem"}, f"not valid under {CA}=.*other/ca.pem"),
        ({"cert": "server.pem"}, "as a client's: .*purpose"),
    ],
)
async def test_bad_settings_fail_at_once_on_either_side(files, use, wrong, match):
    async with transport.listen() as plain:
        use(settings(files, **wrong))
        await raises(AuthError, match, transport.listen())
        await raises(AuthError, match, transport.connect(plain.address, timeout=1000))


async def test_a_peer_that_does_not_match_is_named_on_both_sides(files, use, spawn):
    secure, plain = spawn(_listen, env=settings(files)), spawn(_listen, env=OFF)
    addresses = {listener: listener.recv() for listener in (secure, plain)}
    foreign = {"cert": "other/cert.pem", "key": "other/key.pem"}
    for listener, env, token, told, logged in [
        (
            secure,
            OFF,
            "job",
            "it uses TLS and this process does not",
            "this process uses TLS and it does not",
        ),
        (plain, settings(files), "job", "this process uses TLS and it does not", "it uses TLS and this"),
        (secure, settings(files, **foreign, ca="other/ca.pem"), "job", "its TLS cert", "it refused this"),
        (secure, settings(files, **foreign, ca="both.pem"), "job", "it refused this", "its TLS cert"),
        (secure, settings(files), "another job", "tokens differ", "tokens differ"),
    ]:
        use(env)
        await raises(AuthError, told, transport.connect(addresses[listener], token=token, timeout=1000))
        assert logged in listener.recv()
    await delivers(secure, addresses[secure])


async def test_clients_that_skip_their_own_checks_are_refused(files, use, spawn):
    use(settings(files))
    listener = spawn(_listen, env=settings(files))
    address = listener.recv()
    for cert, version, alert in [
        (None, ssl.TLSVersion.TLSv1_3, "CERTIFICATE_REQUIRED|certificate required"),
        ("expired.pem", ssl.TLSVersion.TLSv1_3, "CERTIFICATE_EXPIRED"),
        ("cert.pem", ssl.TLSVersion.TLSv1_2, "PROTOCOL_VERSION"),
    ]:
        context = ssl.create_default_context(cafile=files / "ca.pem")
        context.maximum_version = version
        if cert:
            context.load_cert_chain(files / cert, files / "key.pem")
        with (
            pytest.raises(ssl.SSLError, match=alert),
            socket.create_connection(sockets.parse(address), 30) as sock,
            context.wrap_socket(sock, server_hostname="127.0.0.1") as wrapped,
        ):
            wrapped.recv(1)
        assert "refused 127.0.0.1" in listener.recv()
    await delivers(listener, address)


@pytest.mark.parametrize("on", [True, False], ids=["tls", "plain"])
async def test_a_proxy_sees_names_and_bytes_only_without_tls(certificates, use, spawn, on):
    use(env := certificates.env if on else OFF)
    listener, recorded = spawn(_listen, env=env), []
    name, meta, tensor = "layers.7.secret", "private note " * 100_000, samples.noise(3 * MIB, 1)

    def record(offset, data):
        recorded.append(data)
        return data

    async with (
        proxy(listener.recv(), record) as front,
        transport.connect(front, token="job", backend="tcp") as sender,
    ):
        await sender.send({name: tensor}, meta=meta)
        await sender.flush()
        assert await anyio.to_thread.run_sync(listener.recv) == (meta, {name: tensor.numpy().tobytes()})
    wire, data = b"|".join(recorded), tensor.numpy().tobytes()
    assert len(wire) > len(data) + len(meta)
    assert [text in wire for text in (b"RLBR", name.encode(), b"private note")] == [not on] * 3
    assert any(data[at : at + 16] in wire for at in range(0, len(data), 100_003)) != on


@pytest.mark.parametrize(
    ("change", "lease", "error", "match"),
    [
        (flip, 5, transport.ProtocolError, "TLS stream was damaged"),
        (lambda offset, data: data[: max(0, 500_000 - offset)], 1, transport.PeerLost, "moved nothing"),
    ],
    ids=["flipped-bit", "swallowed-bytes"],
)
async def test_damage_on_the_way_is_never_delivered(certificates, use, change, lease, error, match):
    use(certificates.env)
    await damaged(change, lease, error, match)


def test_auto_never_tries_ucx_and_a_named_one_works(certificates, spawn):
    plain, secure = (spawn(_tried, env=env) for env in (OFF, certificates.env))
    assert plain.recv() == [["nixl", "ucx", "tcp"], ["ucx"]]
    assert secure.recv() == [["tcp"], ["ucx"]]


def _tried(parent):
    async def through(backend):
        tried.clear()
        async with channel(backend=backend) as (sender, receiver):
            await sender.send({"w": full(MIB, 7)})
            assert torch.equal((await receiver.recv()).tensors["w"], full(MIB, 7))
        return list(dict.fromkeys(tried))

    registry.load("shm").rank = registry.load("cuda_ipc").rank = None  # as between two hosts
    tried, logger = [], logging.getLogger("transport")
    logger.setLevel(logging.INFO)
    logger.addFilter(
        lambda record: tried.extend(re.findall(r"^(?:passed over|using) (\w+)", record.getMessage()))
    )
    return [anyio.run(through, backend) for backend in ("auto", "ucx")]


async def test_the_recipe_in_the_manual(tmp_path, use):
    page = (ROOT / "docs" / "security.md").read_text()
    (recipe,) = re.findall(r"```sh\n(openssl req.*?)```", page, re.DOTALL)
    script = f"{recipe}printenv {CERT} {KEY} {CA}"
    paths = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, text=True).splitlines()
    use(dict(zip(OFF, paths, strict=True)))
    async with transport.listen() as listener:
        await still_serves(listener, backend="tcp")
        use(OFF)
        await raises(AuthError, "it uses TLS", transport.connect(listener.address))


def test_the_doctor_says_what_is_not_encrypted(files, tmp_path, use):
    use(settings(files))
    result = doctor(tmp_path, "--json", "--backend=tcp", "--backend=ucx")
    assert [found["status"] for found in json.loads(result.stdout)["backends"]] == ["ok", "ok"]
    assert "TLS is on. Not encrypted, and used only where named: ucx\n" in result.stderr


def test_the_doctor_blames_no_backend_for_a_bad_certificate(files, tmp_path, use):
    use(settings(files, cert="expired.pem"))
    result = doctor(tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"error: the check of TLS.* failed: .*expired.pem .* has expired\n", result.stderr)


async def test_certificates_are_renewed_under_an_open_listener(files, tmp_path, use, caplog):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    use(settings(tmp_path))
    async with transport.listen() as listener:
        shutil.copy(files / "other/cert.pem", tmp_path)  # its key is not there yet
        await still_serves(listener, backend="tcp")
        assert caplog.text.count("going on with the certificate from before") == 1
        shutil.copytree(files / "other", tmp_path, dirs_exist_ok=True)
        use(settings(files / "other"))
        await still_serves(listener, backend="tcp")


async def test_a_socket_that_was_shut_down_or_broken_still_reads_through_tls(certificates):
    files = tls.Files(certificates.cert, certificates.key, certificates.ca)
    near, far = socket.socketpair()
    near, far = files.wrap(near, listening=False), files.wrap(far, listening=True)
    with near, far:
        async with anyio.create_task_group() as group:
            for sock in (near, far):
                sock.setblocking(False)
                group.start_soon(sockets.secure, sock)
        far.sendall(b"last words")
        near.shutdown(socket.SHUT_RDWR)
        for data in (b"a long message", b"short"):
            with pytest.raises(BrokenPipeError):
                near.send(data)
        assert near.recv(100) == b"last words"


def test_a_whole_job_syncs_and_sees_a_crash_without_waiting_for_a_lease(certificates, use, spawn):
    use(certificates.env)
    options = {"backend": "tcp", "mib": 12, "lease": 120}
    with blocking.Coordinator() as coordinator:
        cluster = Cluster(coordinator.url, lambda *args: spawn(*args, env=certificates.env))
        (trainer,), (doomed,) = cluster.trainers(**options), cluster.group("doomed", **options)
        ranks = cluster.group("pair", 2, **options)
        trainer.publish(1)
        assert everyone([*ranks, doomed], "sync") == [1, 1, 1]
        assert trainer.wait().delivered == ["doomed", "pair"]
        doomed.each_chunk("die", after=3)
        doomed.start("sync")
        trainer.publish(2)
        assert everyone(ranks, "sync") == [2, 2]
        report = trainer.wait()
        assert (report.delivered, "died" in report.dropped["doomed"]) == (["pair"], True)
        assert everyone(ranks, "holds", 2) == [True, True]
        use(OFF)
        with pytest.raises(AuthError, match="it uses TLS"), blocking.Subscriber(coordinator.url, blank()):
            pass
