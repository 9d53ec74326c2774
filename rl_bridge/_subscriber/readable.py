"""What `rl-bridge verify` may read of a generator rank."""

import contextlib
from typing import Protocol

from resilience._layout import Shard
from resilience._membership import Membership
from resilience._transfer import Describer, ShardBuffer

from .._member import MOVED_ON, Held, Readable, Unreadable
from .._weights import Renamer, resolve
from .applying import Applying
from .elastic_weights import GroupView


class Keeper(Protocol):
    """Knows when weights that are not served can be read all the same. Both calls may raise `Unreadable`."""

    def shards(self) -> dict[str, list[Shard]]: ...

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Keeps them mapped."""


def readable(
    applying: Applying, membership: Membership, rename: Renamer | None, keeper: Keeper | None
) -> dict[Held, Readable]:
    if applying.may_unmap and not keeper:  # reading unmapped memory would kill the generator
        raise Unreadable("it has serve=False, so its weights may be unmapped or repacked, and are not read")
    target, stamp, live = applying.target, applying.stamp, applying.live
    if target is None or stamp is None:
        raise Unreadable(
            "it is in the middle of an apply, its last one failed, or its weights were discarded"
            if target
            else "it has applied no version"
        )

    def check(_: object = None) -> None:
        if applying.stamp != stamp or applying.live is not live:
            raise Unreadable(MOVED_ON)
        view = membership.view
        # From then on, the weights function may use this memory for the next layout.
        if isinstance(target.keeps, GroupView) and not (view and view.epoch == target.keeps.epoch):
            raise Unreadable("its group has changed, and it has not synced since")

    def shard_buffer() -> ShardBuffer:
        # Not the target's own, which still has the old tensor where the caller has put in another.
        found = Describer().describe(keeper.shards() if keeper else resolve(target.weights, rename=rename))
        if found.layout.digest != target.layout.digest:
            raise Unreadable("its weights have changed in name, shape, dtype or tying since its last sync")
        return found

    check()
    held = Held(stamp, target.layout.digest, manifest=applying.manifest.digest if applying.manifest else b"")
    return {held: Readable(shard_buffer, check, keeper.reading if keeper else contextlib.nullcontext)}
