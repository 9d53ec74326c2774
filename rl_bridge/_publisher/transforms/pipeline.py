"""From the weights that `publish` is given to what is copied and what is computed."""

from typing import Literal, NamedTuple

import torch

from resilience._layout import ShardLayout
from resilience._transfer import Describer, Narrowing, ShardBuffer

from ..._weights import Rename, Trained, Weights, Which, chooser, renamer, trained
from .compute import Computation
from .recipe import Recipe, recipe


class Prepared(NamedTuple):
    """What one snapshot is made from."""

    layout: ShardLayout
    copied: ShardBuffer
    computation: Computation | None


class Pipeline:
    """Applies a publisher's `rename`, `lora`, `fp8` and `dtype`."""

    def __init__(
        self,
        rename: Rename | None,
        lora: Literal["merged", "adapter"],
        fp8: Which,
        narrowing: Narrowing | None,
    ) -> None:
        if lora not in ("merged", "adapter"):
            raise ValueError(f'lora must be "merged" or "adapter", not {lora!r}')
        self.mostly_frozen = False
        self._rename, self._merge = renamer(rename), lora == "merged"
        exempt = self._float32 = set[str]()
        self._narrowing = narrowing and (lambda name, own: own if name in exempt else narrowing(name, own))
        self._chosen = None if fp8 is False else chooser(fp8)
        self._describer = Describer(self._narrowing)
        self._bare: ShardLayout | None = None
        self._layout: ShardLayout | None = None  # the same, with its notes
        self._recipe: tuple[list[object], Recipe] | None = None

    def prepare(self, weights: Weights) -> Prepared:
        found = trained(weights, self._rename, merge=self._merge)
        self._float32.clear()
        self._float32.update(found.float32)
        if self._chosen is None and not found.loras:
            copied = self._describer.describe(found.shards)
            prepared = Prepared(copied.layout, copied, None)
        else:
            prepared = self._computed(found)
        if self._layout is None or prepared.layout is not self._bare or found.notes != self._layout.notes:
            self._bare, self._layout = prepared.layout, prepared.layout.noted(found.notes)
            self.mostly_frozen = found.mostly_frozen()
        copied = (
            prepared.copied if prepared.computation else ShardBuffer(self._layout, prepared.copied.tensors)
        )
        return Prepared(self._layout, copied, prepared.computation)

    def _computed(self, found: Trained) -> Prepared:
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
            signature += (
                name,
                dtypes[name],
                *((x.transposed, x.expert, x.b.split, x.a.split) for x in loras),
            )
            for group in (shards, *(factor.shards for x in loras for factor in (x.b, x.a))):
                signature += (group[0].tensor.dtype, group[0].global_shape, *(shard.box for shard in group))
        copied = self._describer.describe({n: s for n, s in found.shards.items() if n not in dtypes})
        signature.append(copied.layout)
        if self._recipe is None or self._recipe[0] != signature:
            self._recipe = signature, recipe(copied.layout, found, dtypes)
        made = self._recipe[1]
        return Prepared(made.layout, copied, Computation(made, found))
