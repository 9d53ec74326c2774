"""Real etcd servers for tests and chaos runs. `.ci/install-etcd` provides the program."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import msgspec
import psutil

from tests import ROOT


def program():
    found = shutil.which("etcd", path=ROOT / ".tools/bin") or shutil.which("etcd")
    if not found:
        raise RuntimeError("there is no etcd: run .ci/install-etcd")
    return found


def free_ports(count):
    """Below the ephemeral range, so that no outgoing connection takes one while its server is down."""
    ports = []
    for port in random.SystemRandom().sample(range(15000, 32000), 100 + count):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
    return ports[:count]


def free_address():
    """For a server that starts late or restarts: a port that the kernel chose could go to another meanwhile."""
    return f"127.0.0.1:{free_ports(1)[0]}"


class Certificates:
    """A new CA, and one certificate from it that serves 127.0.0.1 and identifies a client."""

    def __init__(self, directory):
        self.ca, self.cert, self.key = (f"{directory}/{name}.pem" for name in ("ca", "cert", "key"))
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for arguments in (
            "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
            "-subj /CN=etcd -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
            " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
            " -addext extendedKeyUsage=serverAuth,clientAuth",
        ):
            subprocess.run(f"{new} {arguments}".split(), cwd=directory, check=True, capture_output=True)

    @property
    def env(self):
        """What turns TLS on in rl-bridge."""
        return {"RL_BRIDGE_TLS_CERT": self.cert, "RL_BRIDGE_TLS_KEY": self.key, "RL_BRIDGE_TLS_CA": self.ca}

    def context(self):
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.cert, self.key)
        return context


class Node:
    def __init__(self, command, address, tls, directory):
        self.address, self.log, self.data = address, directory / "log", directory / "data"
        self._command, self._tls, self._process = [*command, f"--data-dir={self.data}"], tls, None
        directory.mkdir()

    def start(self):
        """Also after `kill`, with the data that it had."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}
        if os.uname().machine == "aarch64":
            env["ETCD_UNSUPPORTED_ARCH"] = "arm64"
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=env)
        self.pid = self._process.pid

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        while psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.002)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def call(self, path, body=None, timeout=30):
        """One request to etcd's JSON interface, such as `call("kv/compaction", {"revision": 9})`."""
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            *([urllib.request.HTTPSHandler(context=self._tls.context())] if self._tls else []),
        )
        url = f"{'https' if self._tls else 'http'}://{self.address}/v3/{path}"
        with opener.open(url, msgspec.json.encode(body or {}), timeout) as response:
            return json.load(response)

    def wait(self, timeout=30):
        """Until it answers with a quorum behind it."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self.call("kv/range", {"key": "AA=="}, 0.5)
            except OSError as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"etcd does not answer:\n{self.log.read_text()[-2000:]}") from error
                time.sleep(0.02)


class Etcd:
    """`with Etcd(3) as etcd:` runs a cluster on loopback, and `etcd.url("job")` names a job on it.

    `hosts` gives each node an IP address that this process can reach, and `prefixes` a command to run under, which
    must exec it, such as `["ip", "netns", "exec", "a"]`. `tls` takes `Certificates`, and `mutual` demands the client's.
    Elections are quick by default, which also lets etcd grant leases of one second.
    """

    def __init__(self, size=1, *, hosts=None, prefixes=None, tls=None, mutual=False, election_ms=300):
        hosts = hosts or ["127.0.0.1"] * size
        ports = iter(free_ports(2 * len(hosts)))
        peers = [f"http://{host}:{next(ports)}" for host in hosts]
        self._directory = Path(tempfile.mkdtemp(prefix="etcd-"))
        self._query = f"?ca={tls.ca}" + (f"&cert={tls.cert}&key={tls.key}" if mutual else "") if tls else ""
        self.nodes = []
        for index, (host, peer) in enumerate(zip(hosts, peers, strict=True)):
            address = f"{host}:{next(ports)}"
            client = f"{'https' if tls else 'http'}://{address}"
            command = [
                *(prefixes[index] if prefixes else []),
                program(),
                f"--name=n{index}",
                f"--listen-client-urls={client}",
                f"--advertise-client-urls={client}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                "--initial-cluster=" + ",".join(f"n{i}={url}" for i, url in enumerate(peers)),
                f"--election-timeout={election_ms}",
                f"--heartbeat-interval={election_ms // 10}",
                "--pre-vote=true",
                "--unsafe-no-fsync",  # a busy disk would hold up its elections, and no test loses power
                *([f"--cert-file={tls.cert}", f"--key-file={tls.key}"] if tls else []),
                *(["--client-cert-auth", f"--trusted-ca-file={tls.ca}"] if mutual else []),
            ]
            self.nodes.append(Node(command, address, tls, self._directory / str(index)))

    def url(self, job="job", nodes=None):
        return f"etcd://{','.join(node.address for node in nodes or self.nodes)}/{job}{self._query}"

    def leader(self, timeout=30):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            for node in self.nodes:
                with contextlib.suppress(OSError):
                    status = node.call("maintenance/status", timeout=0.3)
                    if status.get("leader") == status["header"]["member_id"]:
                        return node
            time.sleep(0.02)
        raise TimeoutError(f"etcd had no leader for {timeout} s")

    def __enter__(self):
        try:
            for node in self.nodes:
                node.start()
            for node in self.nodes:
                node.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, kind=None, *_):
        for node in self.nodes:
            if kind:
                print(
                    f"etcd at {node.address}, exit status {node._process.poll()}:",
                    node.log.read_text()[-4000:],
                )
            node.kill()
        shutil.rmtree(self._directory)
