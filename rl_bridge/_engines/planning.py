"""From the published names to a load plan for each of a worker's models, or to the reason why there is none."""

import fnmatch
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from resilience import LayoutError

from .engine import Model
from .messages import Listed
from .tracing import LoaderTrace, ParameterRegion, trace

log = logging.getLogger("rl_bridge")
DRAFT = "draft."
_OPTIONAL = re.compile(r"(^|\.)_?(q|k|v|kv|prob)_(scale|zero_point)$")  # of a quantised KV cache
_HEAD, _EMBEDDING = re.compile(r"(^|\.)lm_head\.weight$"), re.compile(r"(embed\w*|wte)\.weight$")
_UNPACKED = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")


class LoadPlan:
    """How one model takes the published tensors. Its names lack the `prefix` under which they are published."""

    def __init__(self, model: Model, tensors: Sequence[Listed], prefix: str = "") -> None:
        self.model, self.prefix = model, prefix
        self.trace: LoaderTrace = trace(model, tensors)
        self.ties = _ties(self.trace, tensors, model.ties_head)
        """Tensors that are not loaded, since the engine has one parameter for them and for another."""
        for name in self.ties:
            self.trace.copies.pop(name, None)
        self.tensors = [t for t in tensors if t.name in self.trace.copies or t.name in self.trace.reads]
        self.kept: list[str] = []
        """Parameters of which all or a part is not published, and stays as it is."""
        self._regions: dict[str, list[ParameterRegion]] = defaultdict(list)
        for copies in self.trace.copies.values():
            for _, region in copies:
                self._regions[region.parameter].append(region)
        self._filled = Counter[str]()
        for region, _ in self.trace.fills:
            self._filled[region.parameter] += math.prod(region.shape)
        self._involved = {*self.trace.computed, *self.trace.read_back}
        self._involved.update(name for name in self._regions if self._written(name) > self._size(name))

    def plain(self, name: str) -> bool:
        """Whether all that the loader does with this tensor is to copy boxes of it, in no particular order."""
        return name not in self.trace.reads and not any(
            region.parameter in self._involved for _, region in self.trace.copies[name]
        )

    def loads(self, parameter: str) -> bool:
        return parameter in self._regions or parameter in self.trace.computed

    def check_complete(self, keep: Sequence[str], shared: set[str]) -> None:
        """Every parameter must be written, but for those in `keep` and those that another model's plan writes."""
        unknown = tuple(name.rsplit(".", 2)[0] for name in self.trace.untraced)
        missing = []
        for name in self.trace.required:
            if name in shared or _OPTIONAL.search(name) or name.startswith(unknown) or self._covered(name):
                continue
            if not any(fnmatch.fnmatchcase(self.prefix + name, pattern) for pattern in keep):
                missing.append(f"{'part of ' * self.loads(name)}{self.prefix + name!r}")
            else:
                self._check_keepable(name)
                self.kept.append(name)
        if missing:
            more = f" and {len(missing) - 5} more" if missing[5:] else ""
            raise LayoutError(
                f"the trainer publishes nothing for the engine's {', '.join(missing[:5])}{more}; publish what a "
                "checkpoint of the server's model holds, or name what is frozen in keep="
            )

    def _check_keepable(self, name: str) -> None:
        path = name.rpartition(".")[0]
        layer = self.model.module.get_submodule(path)
        method = getattr(layer, "quant_method", None)
        if method is not None and type(method).__name__ not in _UNPACKED:
            why = f"{type(method).__name__} would process it a second time"
        elif not self.model.in_place and any(self.loads(n) for n, _ in layer.named_parameters(path, False)):
            why = "the engine reloads its layer as a whole"
        elif self.model.in_place and name in self.trace.padded:
            why = "the engine zeroes it before a reload"
        else:
            return
        raise LayoutError(f"keep= cannot leave out {name!r}, since {why}; publish it")

    def _size(self, parameter: str) -> int:
        return math.prod(self.trace.forms[parameter].shape)

    def _written(self, parameter: str) -> int:
        copied = sum(math.prod(region.shape) for region in self._regions.get(parameter, ()))
        return copied + self.trace.computed[parameter] + self._filled[parameter]

    def _covered(self, parameter: str) -> bool:
        """A fused parameter can lack one of its tensors, and that gap must not pass for padding."""
        form, size, written = self.trace.forms[parameter], self._size(parameter), self._written(parameter)
        if not self.loads(parameter):
            return size == self._filled[parameter]
        if written >= size or "scale" in parameter.rpartition(".")[2]:  # a fused tensor may have one scale
            return True
        if len(form.shape) == 3:  # Experts are padded alike, and by less than a missing half of w13.
            experts = Counter[int]()
            for region in self._regions.get(parameter, ()):
                experts[region.offset // form.stride[0]] += math.prod(region.shape)
            alike = len(experts) <= 1 or (len(experts) == form.shape[0] and len(set(experts.values())) == 1)
            return alike and 2 * written > size
        return written - self._filled[parameter] >= self.trace.padded.get(parameter, size)


def plan(models: Sequence[Model], tensors: Sequence[Listed], keep: Sequence[str]) -> list[LoadPlan]:
    """A draft is left as it is if nothing of its own is published: that can slow decoding, and changes no token."""
    main, *drafts = models
    own = [tensor for tensor in tensors if not (drafts and tensor.name.startswith(DRAFT))]
    named = [replace(t, name=t.name.removeprefix(DRAFT)) for t in tensors if t.name.startswith(DRAFT)]
    plans, taken = [_complete(main, own, "", keep, set())], set(main.module.parameters())
    for draft in drafts:
        shared = {name for name, parameter in draft.module.named_parameters() if parameter in taken}
        if named:
            plans.append(_complete(draft, named, DRAFT, keep, shared))
        elif draft.shares_checkpoint and _feeds(draft, own, plans[0]):
            plans.append(_complete(draft, own, "", keep, shared))
        else:
            log.warning("the draft model keeps its weights, since the trainer publishes none of its own")
    return plans


def _feeds(draft: Model, tensors: Sequence[Listed], main: LoadPlan) -> bool:
    """Whether the draft takes a tensor that the main model does not."""
    used = {tensor.name for tensor in main.tensors} | main.ties.keys()
    unused = {tensor.name for tensor in tensors if not tensor.tied} - used
    try:
        found = trace(draft, [tensor for tensor in tensors if not tensor.tied])
    except LayoutError:  # some loaders insist on their layers
        return any("mtp" in name or "eh_proj" in name for name in unused)
    return not unused.isdisjoint({*found.copies, *found.reads})


def _complete(
    model: Model, tensors: Sequence[Listed], prefix: str, keep: Sequence[str], shared: set[str]
) -> LoadPlan:
    """A tied tensor goes by one name, as in a checkpoint, unless the engine wants the other too."""

    def attempt(tensors: Sequence[Listed]) -> LoadPlan:
        made = LoadPlan(model, tensors, prefix)
        made.check_complete(keep, shared)
        return made

    try:
        return attempt([tensor for tensor in tensors if not tensor.tied])
    except LayoutError as error:
        if not any(tensor.tied for tensor in tensors):
            raise
        try:
            return attempt(tensors)
        except LayoutError:
            raise error from None


def _ties(found: LoaderTrace, tensors: Sequence[Listed], ties_head: bool) -> dict[str, str]:
    first: dict[object, str] = {}
    ties = {
        name: other
        for name, copies in found.copies.items()
        if name not in found.reads and (other := first.setdefault(tuple(copies), name)) != name
    }
    taken = {*found.copies, *found.reads}
    for head in tensors:  # A loader passes over the head of a tied model without a word.
        if ties_head and head.name not in taken and _HEAD.search(head.name):
            for table in tensors:
                if table.shape == head.shape and table.name in taken and _EMBEDDING.search(table.name):
                    ties.setdefault(head.name, table.name)
    return ties
