"""This process's place in a job that torchrun, mpirun or Slurm has started."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from typing import TypedDict

from resilience._membership.store import SCHEME, check_url, is_etcd
from transport._link import job_token, join, parse

from .._member import BlockingObject
from .coordinator import Coordinator

_PORT = 29600
_SPECIAL_STEPS = 0xFFFFFFF0  # from here on, Slurm's numbers for a batch script or an interactive shell
_LAUNCHERS = (  # each one's variables for the rank, the world size, and the ranks on this node
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)


class LaunchPlace(TypedDict):
    """Keyword arguments for a `Publisher` or a `Subscriber`."""

    url: str
    rank: int
    world_size: int
    token: str | bytes | None
    address: str | None


@contextlib.contextmanager
def launched(
    url: str | None = None, *, host: bool = False, token: str | bytes | None = None
) -> Iterator[LaunchPlace]:
    """Read the rank and the world size from the environment. With `host`, rank 0 runs the coordinator.

    The URL is `url`, or RL_BRIDGE_URL, or a port of the launcher's first node that depends on the user and
    on the Slurm job.
    """
    rank, world_size, _ = _ranks()
    url = url or default_url(token)
    check_url(url)
    with contextlib.ExitStack() as stack:
        address = None
        if not is_etcd(url):
            name, port = parse(url.removeprefix(SCHEME))
            anywhere, loops_back = _wildcard(name) if job_token(token) else (None, False)
            if host and rank == 0:
                stack.enter_context(BlockingObject(Coordinator(join(anywhere or name, port), token=token)))
            if anywhere and loops_back and not os.environ.get("RL_BRIDGE_ADDRESS"):
                address = join(anywhere, 0)
        yield LaunchPlace(url=url, rank=rank, world_size=world_size, token=token, address=address)


def default_url(token: str | bytes | None = None) -> str:
    """Where this process's job meets, if nothing is passed."""
    if url := os.environ.get("RL_BRIDGE_URL"):
        return url
    number = os.geteuid() + 65537 * _number("SLURM_JOB_ID", default=0)
    port = _PORT - 3 * (number % 3163)  # below the ephemeral ports, and never torch's 29400 or 29500
    alone = _ranks()[2]
    if alone and not job_token(token):
        # Only loopback may be bound. All of 127.0.0.0/8 is, which keeps apart jobs that draw the same port.
        return SCHEME + join(str(ipaddress.ip_address("127.0.0.1") + number % 16777213), port)
    if not (node := _first_node() or (alone and socket.gethostname())):
        raise ValueError(
            "the ranks are on several nodes, and the launcher names no first one; set RL_BRIDGE_URL"
        )
    return SCHEME + join(node, port)


def _ranks() -> tuple[int, int, bool]:
    """The rank, the world size, and whether all ranks are on this node. The innermost launcher counts."""
    for rank, size, local in _LAUNCHERS:
        if rank in os.environ:
            one_node = _number("SLURM_STEP_NUM_NODES", default=0) == 1 or not _first_node()
            here = _number(local, default=_number(size) if one_node else 0)
            alone = here == _number(size) or _first_node() == "localhost"
            return _number(rank), _number(size), alone
    if _in_step():
        tasks = _number("SLURM_STEP_NUM_TASKS", default=_number("SLURM_NTASKS", default=1))
        nodes = _number("SLURM_STEP_NUM_NODES", default=_number("SLURM_NNODES", default=1))
        return _number("SLURM_PROCID"), tasks, nodes == 1
    return 0, 1, True


def _in_step() -> bool:
    """Whether srun has started this process. A batch script sees the task count too, but runs only once."""
    step = os.environ.get("SLURM_STEP_ID", "0" if "SLURM_STEP_NUM_TASKS" in os.environ else "").strip()
    return "SLURM_PROCID" in os.environ and step.isdecimal() and int(step) < _SPECIAL_STEPS


def _number(name: str, default: int | None = None) -> int:
    value = os.environ.get(name, "").strip()
    if not value and default is not None:
        return default
    if not value.isdecimal():
        raise ValueError(f"the launcher's {name} should be a whole number, but it is {value or 'not set'}")
    return int(value)


def _first_node() -> str | None:
    if master := os.environ.get("MASTER_ADDR"):
        return master.strip("[]")
    # Under mpirun the step is that of its daemons, which leaves out the first node.
    by_mpirun = "OMPI_COMM_WORLD_RANK" in os.environ or "MPI_LOCALNRANKS" in os.environ
    step = None if by_mpirun else os.environ.get("SLURM_STEP_NODELIST")
    nodes = step or os.environ.get("SLURM_JOB_NODELIST", "")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0] or None  # "gpu[07-09,12],x" gives gpu07


def _wildcard(name: str) -> tuple[str | None, bool]:
    """For a host name: every interface of its family, and whether the name leads to loopback here.

    Debian gives a host's own name the address 127.0.1.1, which other hosts could not use.
    """
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return None, False
    if name == "localhost":
        return None, False
    try:
        found = min(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM), key=lambda entry: entry[0])
    except OSError as error:
        raise ValueError(
            f"cannot resolve the coordinator's host {name!r} ({error}); set RL_BRIDGE_URL"
        ) from None
    ip = ipaddress.ip_address(found[4][0])
    return "::" if ip.version == 6 else "0.0.0.0", ip.is_loopback
