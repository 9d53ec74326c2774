"""With no settings, on a node that other users and other jobs use too."""

import contextlib
import os
import socket

import pytest
import torch

import rl_bridge
import transport
from bench.hosts import Network, enter
from rl_bridge.blocking import Coordinator, Job, Publisher, Subscriber
from tests.rl_bridge.tools.inspect.commands import run
from transport._link import users

ALICE, BOB = 61001, 61002


def user(parent, namespace, uid):
    """Runs the functions that it is sent, as that user, on a host of the test's own."""
    enter(namespace)
    with (
        contextlib.ExitStack() as stack
    ):  # once as root, since another user may be unable to read the modules
        url = stack.enter_context(Coordinator()).url
        stack.enter_context(Publisher(url)).publish({"w": torch.zeros(2)}, 1)
        assert generate(stack, url) == 0
    os.setuid(uid)
    with contextlib.ExitStack() as stack:
        while order := parent.recv():
            function, *args = order
            try:
                parent.send(function(stack, *args))
            except (OSError, transport.TransportError) as error:
                parent.send(error)


def train(stack, value):
    place = stack.enter_context(rl_bridge.launched(host=True))
    stack.enter_context(Publisher(**place, linger=0)).publish({"w": torch.full((2,), float(value))}, 1)
    return place["url"]


def generate(stack, url=None):
    w = torch.full((2,), -1.0)
    with rl_bridge.launched(url) as place, Subscriber(weights={"w": w}, group="gen-0", **place) as subscriber:
        subscriber.sync(timeout=20)
    return w[0].item()


def exclude(stack, url):
    with Job(url) as job:
        return job.exclude(None)


@pytest.fixture
def start(spawn):
    with Network() as network:
        host = network.add()
        yield lambda uid, **env: spawn(user, host.path, uid, env=env)


def test_two_users_neither_collide_nor_get_at_each_others_job(start):
    alice = start(ALICE)
    url = alice.ask((train, 1))
    bob = start(BOB)
    assert bob.ask((train, 2)) != url
    assert (alice.ask((generate,)), bob.ask((generate,))) == (1, 2)
    for attempt in generate, exclude:
        error = bob.ask((attempt, url))
        assert isinstance(error, transport.AuthError)
        assert f"another user (uid {ALICE})" in str(error)
        assert "RL_BRIDGE_TOKEN" in str(error)
    assert alice.ask((generate,)) == 1


def test_a_token_lets_another_user_in(start):
    token = {"RL_BRIDGE_TOKEN": "shared", "MASTER_ADDR": "127.0.0.1"}
    url = start(ALICE, **token).ask((train, 1))
    bob = start(BOB, **token)
    assert bob.ask((train, 2)).partition("//")[2] not in url
    assert bob.ask((generate, url)) == 1


def test_slurm_jobs_of_one_user_stay_apart_and_other_jobs_are_told_what_to_set(start):
    first = start(ALICE, SLURM_JOB_ID="4100")
    first.ask((train, 1))
    second = start(ALICE, SLURM_JOB_ID="4101")
    second.ask((train, 2))
    assert (first.ask((generate,)), second.ask((generate,))) == (1, 2)
    error = second.ask((train, 3))
    assert isinstance(error, OSError)
    assert "another job" in str(error)
    assert "RL_BRIDGE_URL" in str(error)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_kernel_without_socket_diagnostics_gives_the_same_owner(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as server,
        socket.create_connection(server.getsockname()[:2]) as client,
        server.accept()[0] as accepted,
    ):
        ends = family, client.getsockname()[:2], client.getpeername()[:2]
        assert users._asked(*ends) == users._listed(*ends) == (os.geteuid(), os.fstat(client.fileno()).st_ino)
        client.close()
        with pytest.raises(transport.PeerLost):  # and not root's, as the kernel now says
            users.stranger(accepted)


@pytest.mark.parametrize(
    ("command", "said"),
    [("status", "trainer"), ("verify", "ok"), ("trace", "No culprit"), ("exclude --trainer", "excluded")],
)
def test_commands_find_the_job_in_the_environment(url, monkeypatch, command, said):
    monkeypatch.setenv("RL_BRIDGE_URL", url)
    with Publisher(url, linger=0) as publisher, Subscriber(url, {"w": torch.zeros(2)}) as subscriber:
        publisher.publish({"w": torch.ones(2)}, 1)
        subscriber.sync(timeout=20)
        result = run(*command.split(), "--timeout", 20)
    assert result.exit_code == 0
    assert said in result.output
