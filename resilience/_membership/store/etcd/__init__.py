"""etcd as the store, through the JSON form of its v3 API."""

from .store import EtcdStore
from .url import SCHEME, locate

__all__ = ["SCHEME", "EtcdStore", "locate"]
