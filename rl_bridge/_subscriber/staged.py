"""A version that waits to be applied, and the caller's side of an apply."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from resilience import LayoutError
from resilience._agreement import Offer
from resilience._layout import ShardLayout
from resilience._transfer import Shards, Target, glance
from transport._runtime import Ready, in_thread

from .._member import Front
from .._weights import Renamer, any_gathered, check_adapter, has_peft_model, resolve
from .rounds import Round
from .subscribing import Subscribing


class Destination:
    """What a subscriber and its `Staged` objects share on the caller's thread."""

    def __init__(
        self,
        front: Front[Subscribing],
        target: Target | None,
        rename: Renamer | None,
        on_apply: Callable[[int], object] | None,
    ) -> None:
        self.front, self.rename, self.on_apply = front, rename, on_apply
        self.target = target  # the weights as they were given, or as they were last applied
        self.in_hook: int | None = None  # the thread or task that runs on_apply
        self._adapted: bool | None = None  # whether the weights are a PEFT model, once that is known

    def preparation(self, target: Target, manifest: ShardLayout | None) -> Callable[[], None]:
        """Look up the weights as they are now. The result runs on a worker, before they are touched."""
        if self._adapted is None:
            self._adapted = has_peft_model(target.weights)
        if manifest and (manifest.notes.adapter or self._adapted):
            check_adapter(target.weights, self.rename, target.layout, manifest)
        seen = glance(target.weights)
        if seen and seen.signature == target.seen and not (target.moved() or any_gathered()):
            return Ready(target.shard_buffer.one_for_each_device).wait
        target.seen = None
        shards: Shards = resolve(target.weights, reshard=True, rename=self.rename)
        ready = Ready(shard.tensor for parts in shards.values() for shard in parts)

        def prepare() -> None:
            target.refresh(shards)
            target.seen = seen and seen.signature
            ready.wait()

        return prepare

    async def run_hook(self, target: Target, version: int) -> None:
        if self.on_apply is None:
            return
        applying, self.in_hook = self.front.core.applying, self.front.task()
        try:
            if inspect.isawaitable(result := self.on_apply(version)):
                await result
        finally:
            self.in_hook = None
        prepare = Ready(target.shard_buffer.flat()).wait
        with contextlib.suppress(Exception):  # weights that no longer fit are the next apply's to report
            prepare = self.preparation(target, None)

        def sample_again() -> None:  # the hook may have repacked the weights, in place or into new tensors
            with contextlib.suppress(LayoutError):
                prepare()
            applying.take_sample(target)

        await self.front.call(lambda: in_thread(sample_again), shield=True)


class Staged:
    """A version that every rank of the group has fetched. Apply it or discard it, on every rank."""

    def __init__(self, destination: Destination, offer: Offer, round: Round | None) -> None:
        self._destination, self._front, self._core = destination, destination.front, destination.front.core
        self._offer, self._round = offer, round if offer.round else None

    @property
    def version(self) -> int:
        return self._offer.stamp.version if self._offer.stamp else 0

    async def apply(self) -> int:
        """Copy it into the weights, run `on_apply`, and return its version. It needs no peer."""
        if self._round or not await self._still_held():
            with self._core.membership.recorder.operation("apply", **self._fields()):
                await self._write()
        return self.version

    def discard(self) -> "_Done":
        """Drop it, and leave the weights as they are. Awaiting the result is allowed, and not needed."""
        if not self._written:
            self._core.membership.recorder.note("discard", **self._fields())
        self._front.soon(self._core.discard, self._offer)
        return _Done()

    @property
    def _written(self) -> bool:
        return self._core.applying.written is self._offer

    @property
    def _target(self) -> Target | None:
        if self._round is None:
            return self._destination.target
        return request.target if (request := self._round.request) else None

    def _fields(self) -> dict[str, Any]:
        stamp, view, target = self._offer.stamp, self._core.membership.view, self._target
        return {
            "run": stamp.run if stamp else None,
            "version": self.version,
            "epoch": view.epoch if view else None,
            "tensors": len(target.layout.entries) if target else 0,
        }

    async def _still_held(self) -> bool:
        """For a version that the weights had already when it was fetched."""
        target, applying = self._target, self._core.applying
        if target is None or applying.stamp != self._offer.stamp:
            return False
        manifest = None if applying.may_unmap else applying.manifest  # with one, an adapter's base is read
        prepare = self._destination.preparation(target, manifest)

        def intact() -> bool:
            prepare()
            return applying.intact(target)

        return await self._front.call(lambda: in_thread(intact))

    async def _write(self) -> None:
        front, core, offer, round, target = self._front, self._core, self._offer, self._round, self._target
        manifest = round.fetched.manifest if round else core.applying.manifest
        try:
            prepare = self._destination.preparation(target, manifest) if target else lambda: None
        except Exception as error:
            await front.read(functools.partial(core.conclude, offer, error))
            raise
        wrote: list[Target] = []

        async def write() -> None:
            self._destination.target = await core.write(offer, round, prepare)
            wrote.append(self._destination.target)

        try:
            await front.attend(write)
        except KeyboardInterrupt:  # a second Ctrl-C does not wait for the I/O thread by itself
            await front.outlast(lambda: core.changed.until(lambda: not core.applying.copying))
            raise
        finally:
            if wrote:  # even if the caller was cancelled meanwhile
                try:
                    with front.shield():
                        await self._destination.run_hook(wrote[0], self.version)
                    front.soon(core.conclude, offer, None)
                except BaseException as error:
                    await front.read(functools.partial(core.conclude, offer, error))
                    raise


class _Done:
    def __await__(self) -> Any:
        return iter(())
