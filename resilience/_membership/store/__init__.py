"""Where a job's membership records live."""

from transport import AuthError
from transport._link import parse

from .base import QUIET, Put, Record, Store, StoreChanges, StoreFull, Txn
from .embedded import EmbeddedStore, StoreServer

__all__ = [
    "QUIET",
    "SCHEME",
    "Put",
    "Record",
    "Store",
    "StoreChanges",
    "StoreFull",
    "StoreServer",
    "Txn",
    "check_url",
    "connect",
    "is_etcd",
]


SCHEME = "tcp://"


def is_etcd(url: object) -> bool:
    return isinstance(url, str) and url.startswith("etcd://")


def check_url(url: str) -> None:
    if is_etcd(url):
        from .etcd import locate  # on the caller's thread, and only for etcd: httpx takes 0.2 s and 13 MiB

        locate(url)
        return
    try:
        parse(url.removeprefix(SCHEME))
    except (ValueError, AttributeError, TypeError):
        raise ValueError(
            f"{url!r} is not a coordinator's URL: write tcp://host:port or etcd://host:port/job"
        ) from None


async def connect(url: str, token: bytes, lease: float) -> Store:
    if not is_etcd(url):
        return await EmbeddedStore.connect(url.removeprefix(SCHEME), token, lease)
    from .etcd import EtcdStore, locate

    try:
        location = locate(url)
    except ValueError as error:  # a certificate is being replaced, which is no reason to end a running member
        raise AuthError(str(error)) from None
    return await EtcdStore.connect(location, lease)
