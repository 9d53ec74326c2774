"""From the weights that `publish` is given to a version that readers can borrow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from resilience import LayoutError
from resilience._layout import ShardLayout, is_quantised_float
from resilience._transfer import (
    Describer,
    Frozen,
    InPlace,
    Live,
    MemoryPlace,
    Narrowing,
    Recall,
    ShardBuffer,
    check_no_overlap,
    glance,
)
from transport._runtime import CPU, Copies, Ready

from .._weights import Rename, Trained, Weights, Which, chooser, renamer
from .transforms import Computation, Recipe, make_recipe

_TRAINING = 8  # Adam in mixed precision comes to hold 16 bytes for each weight of 2
_Dtype = torch.dtype | Callable[[str], torch.dtype | None] | None


@dataclass
class Draft:
    """What one snapshot is made from."""

    maker: "Snapshotter"
    layout: ShardLayout
    copied: ShardBuffer
    computation: Computation | None  # of the tensors that come after those
    ready: Ready
    place: MemoryPlace


class Snapshotter:
    """Applies `rename`, `lora`, `fp8` and `dtype` to one rank's weights, and copies them into snapshots.

    With `snapshot=False` it only fingerprints them.
    """

    def __init__(
        self,
        rename: Rename | None,
        lora: Literal["merged", "adapter"],
        fp8: Which,
        dtype: _Dtype,
        device: torch.device | None,
        *,
        snapshot: bool,
    ) -> None:
        if lora not in ("merged", "adapter"):
            raise ValueError(f'lora must be "merged" or "adapter", not {lora!r}')
        self.mostly_frozen = False
        self._rename, self._merge = renamer(rename), lora == "merged"
        self._chosen = None if fp8 is False else chooser(fp8)
        self._float32 = set[str]()
        self._narrowing = None if dtype is None else _narrowing(dtype, exempt=self._float32)
        self._device, self._snapshot = device, snapshot
        # Without a function of the caller's, equal weights give equal results.
        self._pure = not (callable(rename) or callable(dtype) or callable(fp8))
        self._describer = Describer(self._narrowing)
        self._recall: Recall | None = None
        self._recipe: tuple[list[object], Recipe] | None = None
        self._bare: ShardLayout | None = None
        self._layout: ShardLayout | None = None  # the same, with its notes
        self._checked: ShardLayout | None = None
        self._in_place = InPlace()
        self._places: dict[tuple[torch.device, int], MemoryPlace] = {}

    def prepare(self, weights: Weights) -> Draft:
        """Runs on the caller's thread."""
        seen = glance(weights) if self._pure else None
        if seen and self._recall and (copied := self._recall.again(seen)):
            layout, computation = copied.layout, None
        else:
            layout, copied, computation = self._describe(Trained(weights, self._rename, merge=self._merge))
            plain = not (computation or layout.notes.adapter)  # a scaling is in no tensor
            self._recall = Recall(seen, copied) if seen and plain else None
        if computation and not self._snapshot:
            raise ValueError(
                'LoRA is merged into a snapshot; leave out snapshot=False, or pass lora="adapter"'
            )
        sources = [*copied.one_for_each_device, *(computation.sources() if computation else ())]
        home = next((tensor.device for tensor in sources if not tensor.is_cpu), CPU)
        if (key := (home, layout.nbytes)) not in self._places:
            # The first version may come before the first step, and so before the optimiser's state.
            nbytes = layout.nbytes if self._snapshot else 0
            self._places[key] = MemoryPlace.beside(home, 2 * nbytes, self._device, peak=_TRAINING * nbytes)
        return Draft(self, layout, copied, computation, Ready(sources), self._places[key])

    def take(self, draft: Draft, reusable: list[ShardBuffer | None]) -> Frozen | Live:
        """Runs on a worker. It takes the only reference to an old snapshot out of `reusable`."""
        layout, place, snapshot = draft.layout, draft.place, reusable.pop()
        if snapshot is None or snapshot.layout is not layout:
            snapshot = None  # free the old memory first
        if layout is not self._checked:
            check_no_overlap(layout)
            self._checked = layout
        if not self._snapshot:
            draft.ready.wait()
            return self._in_place.hold(draft.copied)
        if snapshot is None:
            if not place.pinned:  # the process may have grown since
                place = MemoryPlace.beside(place.device, layout.nbytes, self._device)
            snapshot = place.snapshot(layout)
        sources = list(draft.copied.flat())
        copies = Copies.between(list(snapshot.flat())[: len(sources)], sources)
        draft.ready.wait()
        copies.run()
        return Frozen(snapshot)

    def close(self) -> None:
        """Let go of the caller's weights."""
        self._in_place = InPlace()

    def _describe(self, found: Trained) -> tuple[ShardLayout, ShardBuffer, Computation | None]:
        self._float32.clear()
        self._float32.update(found.float32)
        if self._chosen is None and not found.loras:
            copied = self._describer.describe(found.shards)
            layout = self._noted(copied.layout, found)
            return layout, ShardBuffer(layout, copied.tensors), None
        dtypes: dict[str, torch.dtype | None] = {}
        signature: list[object] = []
        for name, shards in found.shards.items():
            tensor, loras = shards[0].tensor, found.loras.get(name, ())
            if self._chosen and tensor.itemsize > 1 and self._chosen(name, tensor):
                dtypes[name] = None
            elif loras:
                dtypes[name] = self._narrowing(name, tensor.dtype) if self._narrowing else tensor.dtype
            else:
                continue
            signature += (name, dtypes[name])
            signature += ((x.transposed, x.expert, x.b.split, x.a.split) for x in loras)
            for group in (shards, *(factor.shards for x in loras for factor in (x.b, x.a))):
                signature += (group[0].tensor.dtype, group[0].global_shape, *(shard.box for shard in group))
        copied = self._describer.describe({n: s for n, s in found.shards.items() if n not in dtypes})
        signature.append(copied.layout)
        if self._recipe is None or self._recipe[0] != signature:
            self._recipe = signature, make_recipe(copied.layout, found, dtypes)
        recipe = self._recipe[1]
        return self._noted(recipe.layout, found), copied, Computation(recipe, found)

    def _noted(self, bare: ShardLayout, found: Trained) -> ShardLayout:
        """The same object for as long as nothing changes, since snapshots and routes are reused by it."""
        if self._layout is None or bare is not self._bare or found.notes != self._layout.notes:
            self._bare, self._layout = bare, bare.noted(found.notes)
            self.mostly_frozen = found.mostly_frozen()
        return self._layout


def _narrowing(dtype: _Dtype, exempt: set[str]) -> Narrowing:
    def checked(wanted: object, what: str) -> torch.dtype | None:
        if isinstance(wanted, torch.dtype) and is_quantised_float(wanted):
            raise LayoutError(
                f"{what} is {wanted}, whose values mean nothing without scales: use fp8= instead"
            )
        if wanted is None or (isinstance(wanted, torch.dtype) and wanted.is_floating_point):
            return wanted
        raise TypeError(f"{what} must be a floating-point torch.dtype or None, not {wanted!r}")

    def narrow(name: str, own: torch.dtype) -> torch.dtype:
        if name in exempt:
            return own
        wanted = checked(dtype(name), f"dtype({name!r})") if callable(dtype) else dtype
        return wanted if wanted and own.is_floating_point and wanted.itemsize < own.itemsize else own

    if not callable(dtype):
        checked(dtype, "dtype")
    return narrow
