"""Trying each backend between two child processes. No backend's code runs in the caller's."""

import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Literal

import anyio
import msgspec
import torch

import transport
from transport._link import registry, tls

from .procs import ChildError, Parent, Supervisor

_ROUNDS = 4  # the first warms the pages and the link


class Finding(msgspec.Struct):
    backend: str
    status: Literal["ok", "unavailable", "failed"]
    """`unavailable`: it declined to open. `failed`: it crashed, hung, broke off or delivered other bytes."""
    device: str
    gigabytes_per_second: float | None = None
    reason: str | None = None


class _Trial(msgspec.Struct):
    backend: str
    device: str
    nbytes: int
    lease: float


def backends() -> list[str]:
    return sorted(registry.known())


def examine(supervisor: Supervisor, names: Sequence[str], nbytes: int, timeout: float) -> Iterator[Finding]:
    if supervisor.start("the TLS check", _uses_tls).recv(bool):
        print(_tls_note(names), file=sys.stderr)
    gpus = supervisor.start("the GPU check", _count_gpus).recv(int)
    sending, receiving = (f"cuda:{index % gpus}" if gpus else "cpu" for index in range(2))
    for name in names:
        finding = Finding(name, "failed", "cuda" if gpus else "cpu")
        try:
            outcome = _try(
                supervisor, _Trial(name, sending, nbytes, timeout), _Trial(name, receiving, nbytes, timeout)
            )
        except ChildError as error:
            finding.reason = str(error)
        except TimeoutError:
            finding.reason = f"it hung: the trial did not end within {timeout:g} s"
        else:
            if isinstance(outcome, str):
                finding.status, finding.reason = "unavailable", outcome
            else:
                finding.status, finding.gigabytes_per_second = "ok", nbytes / outcome / 1e9
        finally:
            supervisor.kill_all()
        yield finding


def _try(supervisor: Supervisor, sending: _Trial, receiving: _Trial) -> float | str:
    """The seconds of the best round, or why the link does not open."""
    deadline = time.monotonic() + sending.lease

    def left() -> float:
        return deadline - time.monotonic()

    receiver = supervisor.start("the receiver", _receive, receiving)
    sender = supervisor.start("the sender", _send, sending)
    sender.send(receiver.recv(str, timeout=left()))
    if refusal := sender.recv(timeout=left()):
        return str(refusal)
    seconds = []
    for _ in range(_ROUNDS):
        sender.send(receiver.recv(timeout=left()))  # it has checked the last round, and waits for this one
        seconds.append(sender.recv(float, timeout=left()))
    receiver.join(left())
    sender.join(left())
    return min(seconds)


def _uses_tls(parent: Parent) -> bool:
    """Files that cannot work fail here once, and not as the fault of each backend."""
    return tls.configured() is not None


def _tls_note(names: Sequence[str]) -> str:
    exposed = ", ".join(
        name for name in names if name in registry.BUILT_IN and not registry.load(name).private
    )
    return "TLS is on." + (f" Not encrypted, and used only where named: {exposed}" if exposed else "")


def _count_gpus(parent: Parent) -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _noise(trial: _Trial) -> torch.Tensor:
    words = torch.empty(trial.nbytes // 8, dtype=torch.int64)
    return words.random_(-(1 << 63), None, generator=torch.Generator().manual_seed(0)).to(trial.device)


def _send(parent: Parent, trial: _Trial) -> None:
    async def main() -> None:
        try:
            async with transport.connect(
                parent.recv(str), backend=trial.backend, device=trial.device, lease=trial.lease
            ) as sender:
                parent.send(None)
                data = _noise(trial)
                for _ in range(_ROUNDS):
                    data.bitwise_not_()  # so that no byte of the last round can pass for this one's
                    parent.recv()
                    start = time.perf_counter()
                    await sender.send({"data": data})
                    await sender.flush()
                    parent.send(time.perf_counter() - start)
        except transport.BackendUnavailable as error:
            parent.send(str(error).split(f". {trial.backend}: ", 1)[-1])

    _run(main)


def _receive(parent: Parent, trial: _Trial) -> None:
    async def main() -> None:
        async with transport.listen(
            backend=trial.backend, device=trial.device, lease=trial.lease
        ) as listener:
            parent.send(listener.address)
            async with await listener.accept() as receiver:
                expected = _noise(trial)
                data = expected.clone()
                for _ in range(_ROUNDS):
                    expected.bitwise_not_()
                    parent.send(None)
                    await receiver.recv(into={"data": data})
                    if not torch.equal(data, expected):
                        raise ValueError("the bytes that arrived differ from those that were sent")

    _run(main)


def _run(main: Callable[[], Awaitable[None]]) -> None:
    os.dup2(2, 1)  # UCX and NCCL log to stdout, where the report goes
    torch.set_num_threads(1)
    try:
        anyio.run(main)
    except transport.PeerLost:
        time.sleep(1)  # the peer's own failure says more, so let it be reported first
        raise
