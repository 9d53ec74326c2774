"""etcd as the store. Only `url` may be imported without the `etcd` extra."""

from .store import EtcdStore
from .url import SCHEME, locate

__all__ = ["SCHEME", "EtcdStore", "locate"]
