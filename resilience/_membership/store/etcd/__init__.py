"""etcd as the store, through the JSON form of its v3 API."""

from .store import EtcdStore
from .url import locate

__all__ = ["EtcdStore", "locate"]
