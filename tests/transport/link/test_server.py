"""One port under many peers."""

import time

import anyio

from transport._link import Connection, Server, wire
from transport._runtime import IoThread, together, unless

TOKEN, LEASE, PEERS = b"secret", 60.0, 200


def test_a_crowd_gets_in_within_fewer_turns_of_the_loop_than_it_has_peers():
    """A busy process has slow turns, and a peer that waits for a lease gives up."""
    turns = 0

    async def turn_slowly():
        nonlocal turns
        while True:
            turns += 1
            time.sleep(0.005)
            await anyio.sleep(0)

    async def hang_up(connection):
        pass

    async def crowd():
        async def dial():
            connection = await Connection.dial(server.address, wire.Service.CHANNEL, TOKEN, LEASE, "the port")
            await connection.aclose()

        server = Server(TOKEN, LEASE, {wire.Service.CHANNEL: hang_up})
        await server.open("127.0.0.1:0")
        try:
            assert await unless(turn_slowly, lambda: together([dial] * PEERS))
        finally:
            await server.aclose()

    with IoThread.acquire() as io:
        io.call_blocking(crowd)
    assert 0 < turns < PEERS
