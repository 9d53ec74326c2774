"""A worker's load plans as the shards that its subscriber fills."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from resilience import LayoutError
from resilience._layout import Shard, disjoint, whole
from transport._runtime import DTYPES, bits

from .._member import Unreadable
from .planning import LoadPlan
from .tracing import ParameterRegion, TensorForm, loadable


class Destinations:
    """A tensor is written straight into the parameters, or else into a buffer that goes through `load_weights`.

    A buffer has the tensor's full shape, but only the boxes that the loader takes are fetched. Its other pages
    are never touched, and cost no memory.
    """

    def __init__(self, plans: Sequence[LoadPlan]) -> None:
        self.plans = plans
        self.shards: dict[str, list[Shard]] = {}
        self._users: dict[str, list[tuple[LoadPlan, str]]] = defaultdict(list)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        self._plain: set[str] = set()
        self._fills: list[tuple[torch.Tensor, float]] = []
        published = {}
        for plan in plans:
            for tensor in plan.tensors:
                self._users[name := plan.prefix + tensor.name].append((plan, tensor.name))
                self._shapes[name], published[name] = tensor.shape, DTYPES[tensor.dtype]
        for name, users in self._users.items():
            copies = [(plan, *copy) for plan, own in users for copy in plan.trace.copies.get(own, ())]
            dtypes = {plan.trace.forms[region.parameter].dtype for plan, _, region in copies}
            plain = len(dtypes) == 1 and all(plan.plain(own) for plan, own in users)
            if plain:
                self._plain.add(name)
            if not (plain and all(plan.model.in_place for plan, _ in users)):
                shape, dtype = self._shapes[name], dtypes.pop() if plain else published[name]
                boxes = [box for _, box, _ in copies]
                boxes += [box for plan, own in users for box in plan.trace.reads.get(own, ())]
                self._buffers[name] = buffer = torch.empty(shape, dtype=dtype, device="cpu")
                self.shards[name] = [
                    Shard(buffer[box.slices(whole(shape))], shape, box.offset) for box in disjoint(boxes)
                ]
        self._direct = [name for name in self._users if name not in self._buffers]
        self._loaded = [self._through_loader(plan) for plan in plans]
        self._settled = [self._written_here(plan) for plan in plans]
        self._addresses: list[object] = []
        self._finished = False
        self._repacked: str | None = None
        self._bind(strict=False)

    def begin(self) -> None:
        """In the pause, before the shards are written."""
        for plan in self.plans:
            plan.model.begin()
        self._bind(strict=True)
        for view, value in self._fills:
            view.fill_(value)

    def finish(self) -> None:
        """Once the shards are written. The main model comes last, so that it has the last word on what is shared."""
        first = {} if self._finished else {name: _sample(self.shards[name]) for name in self._one_for_each()}
        for plan, weights, settled in reversed(
            list(zip(self.plans, self._loaded, self._settled, strict=True))
        ):
            plan.model.finish(weights, settled)
        self._finished = True
        if first:
            live = self._live()
            for name, sample in first.items():
                if (held := self._held(name, live)) is None or not torch.equal(_sample(held), sample):
                    self._repacked = self._repacked or name

    def readable(self) -> dict[str, list[Shard]]:
        """For `verify`: the shards in the live parameters, or as the loader got them where it computes on them."""
        live, shards = self._live(), {}
        for name in self._users:
            if name == self._repacked or (held := self._held(name, live)) is None:
                raise Unreadable(f"the engine repacks {name!r} after loading, so it cannot be compared")
            shards[name] = held
        self._tie(shards)
        return {name: shards[name] for name in self.shards}

    def _live(self) -> dict[LoadPlan, dict[str, torch.Tensor]]:
        return {plan: loadable(plan.model.module) for plan in self.plans}

    def _held(self, name: str, live: dict[LoadPlan, dict[str, torch.Tensor]]) -> list[Shard] | None:
        if name not in self._plain:
            return self.shards[name]
        for plan, own in self._users[name]:
            for _, region in plan.trace.copies[own]:
                tensor = live[plan].get(region.parameter)
                if tensor is None or TensorForm.of(tensor) != plan.trace.forms[region.parameter]:
                    return None
        views, shards = self._views(name, live), self.shards[name]
        return views if [view.box for view in views] == [shard.box for shard in shards] else shards

    def _one_for_each(self) -> list[str]:
        """A tensor for each parameter, which is enough to tell whether that is repacked."""
        names: dict[object, str] = {}
        for name, [(plan, own), *_] in self._users.items():
            names.setdefault(
                (plan, plan.trace.copies[own][0][1].parameter) if name in self._plain else name, name
            )
        return list(names.values())

    def _through_loader(self, plan: LoadPlan) -> list[tuple[str, torch.Tensor]]:
        names = [tensor.name for tensor in plan.tensors if plan.prefix + tensor.name in self._buffers]
        return [(name, self._buffers[plan.prefix + name]) for name in names]

    def _written_here(self, plan: LoadPlan) -> set[str]:
        direct = [
            copies for name, copies in plan.trace.copies.items() if plan.prefix + name not in self._buffers
        ]
        return {*plan.kept, *(region.parameter for copies in direct for _, region in copies)}

    def _bind(self, *, strict: bool) -> None:
        """Aim the shards at the parameters, if those have moved. Outside a reload, a repacked one gets a stand-in."""
        live = {plan: loadable(plan.model.module) for plan in self.plans if plan.model.in_place}
        addresses: list[object] = [
            (t.data_ptr(), t.shape, t.stride(), t.dtype)
            for tensors in live.values()
            for t in tensors.values()
        ]
        if addresses == self._addresses and self.shards:
            return
        self._addresses = addresses
        for plan, tensors in live.items():
            used = self._settled[self.plans.index(plan)] | {
                region.parameter for region, _ in plan.trace.fills
            }
            for name in used:
                if name not in tensors or TensorForm.of(tensors[name]) != plan.trace.forms[name]:
                    if strict:
                        raise LayoutError(
                            f"the engine has repacked {name!r}, and cannot undo that for a reload"
                        )
                    shape, stride, dtype = plan.trace.forms[name]
                    tensors[name] = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
                    self._addresses = []
        self.shards.update({name: self._views(name, live) for name in self._direct})
        self._tie(self.shards)
        self._fills = [
            (_view(tensors, region), value)
            for plan, tensors in live.items()
            for region, value in plan.trace.fills
        ]

    def _views(self, name: str, live: dict[LoadPlan, dict[str, torch.Tensor]]) -> list[Shard]:
        views = {}  # by address, since a draft may share a parameter with the main model
        for plan, own in self._users[name]:
            for box, region in plan.trace.copies[own]:
                view = _view(live[plan], region)
                views[view.data_ptr()] = Shard(view, self._shapes[name], box.offset)
        return list(views.values())

    def _tie(self, shards: dict[str, list[Shard]]) -> None:
        """A subscriber refuses a version in which two names for the same memory differ."""
        for plan in self.plans:
            for name, other in plan.ties.items():
                if plan.prefix + name not in self._users:
                    shards[plan.prefix + name] = shards[plan.prefix + other]


def _view(tensors: dict[str, torch.Tensor], region: ParameterRegion) -> torch.Tensor:
    parameter = tensors[region.parameter].data
    return parameter.as_strided(region.shape, region.stride, parameter.storage_offset() + region.offset)


def _sample(shards: list[Shard]) -> torch.Tensor:
    tensor = bits(shards[0].tensor)
    return tensor[tuple(slice(None, None, length // 7 + 1) for length in tensor.shape)].to("cpu", copy=True)
