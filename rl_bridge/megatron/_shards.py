"""Views of a GPTModel's weights, with the boxes that its own `sharded_state_dict()` gives."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from resilience import Box, LayoutError
from resilience._layout import Shard

from .. import models
from .._weights import Float32Shards, Views
from ._checks import check_config, check_gathered, check_tensors
from ._names import Table, checkpoint_names, table

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


def shards(
    model: nn.Module | Sequence[nn.Module], hf_config: "PreTrainedConfig", *, names: Table | None = None
) -> Mapping[str, list[Shard]]:
    """This rank's weights under Hugging Face checkpoint names, as views. Runs no collective.

    `model` is a `GPTModel` or a list of its virtual-pipeline chunks, with or without Megatron's wrappers.
    `names` adds to the table of `hf_config.model_type`. The result may be kept, and published at every step.
    """
    if not isinstance(getattr(hf_config, "model_type", None), str):
        raise TypeError(f"hf_config must be a transformers config, not {type(hf_config).__name__}")
    given = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
    return MegatronShards(given, hf_config, table(hf_config.model_type, names))


class MegatronShards(Mapping[str, list[Shard]]):
    """A model's shards by checkpoint name. Each pass checks that the weights are gathered and have not moved."""

    def __init__(self, given: list[Any], hf_config: Any, names: Table) -> None:
        self._given, self._chunks = given, [_unwrapped(chunk) for chunk in given]
        self._hf_config, self._names = hf_config, names
        self._shards: dict[str, list[Shard]] = {}
        self._addresses: list[int] = []
        for chunk in self._chunks:
            check_config(chunk.config, hf_config)
        self._catalogue = _catalogue(hf_config)
        self._find()
        if self._catalogue:
            check_tensors({name: own[0].global_shape for name, own in self._shards.items()}, self._catalogue)

    def __getitem__(self, name: str) -> list[Shard]:
        return self._shards[name]

    def __len__(self) -> int:
        return len(self._shards)

    def __iter__(self) -> Iterator[str]:
        for outer, chunk in zip(self._given, self._chunks, strict=True):
            check_gathered(outer, chunk)
        self._find()
        return iter(self._shards)

    def _find(self) -> None:
        tensors = [t for chunk in self._chunks for t in itertools.chain(chunk.parameters(), chunk.buffers())]
        if (addresses := [tensor.data_ptr() for tensor in tensors]) == self._addresses:
            return
        found: dict[str, dict[Box, Shard]] = {}  # Two chunks may both have the tied embedding.
        for chunk in self._chunks:
            for key, piece in _pieces(chunk, self._names):
                for name, views in _views(key, piece, chunk.config, self._hf_config, self._names).items():
                    found.setdefault(name, {}).update({view.box: view for view in views})
        kept = self._catalogue.float32 if self._catalogue else ()
        self._shards = {n: (Float32Shards if n in kept else list)(own.values()) for n, own in found.items()}
        self._addresses = addresses


def _catalogue(hf_config: Any) -> models.Catalogue | None:
    """None for a hub repository's own code."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return models.catalogue(hf_config) if type(hf_config) in MODEL_FOR_CAUSAL_LM_MAPPING else None


def _unwrapped(chunk: Any) -> Any:
    inner = chunk
    while isinstance(inner, nn.Module) and "module" in inner._modules:
        inner = inner.module
    if not any(cls.__name__ == "GPTModel" for cls in type(inner).__mro__):
        raise TypeError(
            f"expected a Megatron-Core GPTModel or a list of its chunks, not {type(inner).__name__}"
        )
    for name, parameter in inner.named_parameters():
        if type(parameter) is not nn.Parameter or hasattr(parameter, "__fsdp_param__"):
            raise LayoutError(
                f"Megatron's {name!r} is quantised or sharded by FSDP (it is a {type(parameter).__name__}): "
                "train with the distributed optimizer, and without fp8_param_gather"
            )
    return inner


def _pieces(chunk: Any, names: Table) -> Iterator[tuple[str, Any]]:
    """Megatron's `ShardedTensor`s, by keys that have the layer's number in the whole model."""
    from megatron.core.dist_checkpointing import mapping  # type: ignore[import-untyped]

    kinds = mapping.ShardedTensor, mapping.ShardedTensorFactory
    metadata = {"non_homogeneous_layers": True, "dp_cp_group": chunk.pg_collection.dp_cp}
    for name, value in chunk.sharded_state_dict(metadata=metadata).items():
        if not isinstance(value, kinds) or not checkpoint_names(value.key, names):
            continue
        built = value.build() if isinstance(value, mapping.ShardedTensorFactory) else value
        for piece in built if isinstance(built, list) else [built]:
            if piece.data.untyped_storage().data_ptr() != value.data.untyped_storage().data_ptr():
                raise LayoutError(
                    f"Megatron describes {name!r} only by a copy, as it does for its legacy GroupedMLP: "
                    "use Transformer Engine's grouped experts, or moe_grouped_gemm=False"
                )
            yield _HEAD if name == _HEAD else piece.key, piece
            if name == _EMBEDDING and chunk.share_embeddings_and_output_weights and chunk.post_process:
                yield _HEAD, piece


def _views(key: str, piece: Any, config: Any, hf_config: Any, names: Table) -> dict[str, list[Shard]]:
    leading, targets = piece.prepend_axis_num, checkpoint_names(key, names)
    if any(target.count("*") != leading for target in targets):
        raise LayoutError(
            f"Megatron has {key!r} for {('no', 'each')[leading]} expert: its names= needs {leading} *"
        )
    targets = tuple(t.replace("*", str(piece.global_offset[0])) for t in targets)
    shard = Shard(piece.data.detach(), piece.global_shape[leading:], piece.global_offset[leading:])
    rows, *rest = shard.global_shape
    if len(targets) == 3:  # For each KV head, its query heads, its key and its value.
        groups, width = config.num_query_groups, config.kv_channels
        sizes = [config.num_attention_heads // groups * width, width, width]
    elif len(targets) == 2:
        groups, sizes = 1, [rows // 2 * config.gated_linear_unit] * 2
    else:
        groups, sizes = 1, [hf_config.vocab_size if piece.allow_shape_mismatch else rows]
    if groups * sum(sizes) != rows and not (piece.allow_shape_mismatch and rows > sizes[0]):
        raise LayoutError(
            f"Megatron's {key!r} has {rows} rows, which are not those of {', '.join(targets)}: "
            "check hf_config's vocab_size, the model's gated_linear_unit, and names="
        )
    return Views.of_rows(targets, sizes, rest, groups).of([shard])
