"""The embedded coordinator, or etcd in its place."""

import errno

from resilience._membership.store import SCHEME, StoreServer, check_url, connect, is_etcd
from transport._link import LEASE, job_token, parse

from .._member import AsyncObject, Core, Front


class _Hosting(Core):
    def __init__(self, address: str, token: bytes) -> None:
        self.url = ""
        self._address, self._token, self._store = address, token, StoreServer(token)

    async def open(self) -> None:
        if is_etcd(self._address):
            await (await connect(self._address, self._token, LEASE)).aclose()
            self.url = self._address
            return
        try:
            await self._store.open(self._address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise OSError(
                error.errno,
                f"{error.strerror}. Probably another job runs on this host, and generators that use this address "
                "will join that one. Give every process of this job an RL_BRIDGE_URL with another port",
            ) from None
        self.url = SCHEME + self._store.server.address

    async def aclose(self, cause: BaseException | None) -> None:
        await self._store.aclose()


class Coordinator(AsyncObject[_Hosting]):
    """Keeps a job's membership. No weights pass through it, and it may be restarted on the same address.

    Given an `etcd://` URL it serves nothing: entering it checks that etcd answers.
    """

    def __init__(self, address: str = "127.0.0.1:0", *, token: str | bytes | None = None) -> None:
        if is_etcd(address):
            check_url(address)
        else:
            address = address.removeprefix(SCHEME) if isinstance(address, str) else address
            parse(address)
        secret = job_token(token)
        self._front = Front("coordinator", lambda: _Hosting(address, secret))

    @property
    def url(self) -> str:
        """What to give to publishers and subscribers."""
        return (self._front.last or self._front.core).url
