"""The names and shapes in a checkpoint, from its config.json alone."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from resilience import LayoutError

Shapes = dict[str, tuple[int, ...]]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 26)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]
_MAX_TENSORS = 2_000_000


class General(msgspec.Struct, kw_only=True):
    """What is used of any config, if it is there."""

    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: Any = None
    tie_word_embeddings: bool | None = None
    num_attention_heads: Size | None = None
    num_key_value_heads: Size | None = None


class Dense(msgspec.Struct, kw_only=True):
    model_type: str
    hidden_size: Size
    intermediate_size: Size
    vocab_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1 << 12)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    tie_word_embeddings: bool | None = None

    def shapes(self) -> Shapes:
        return self._like(self.model_type)

    def _like(self, model_type: str) -> Shapes:
        hidden, heads = self.hidden_size, self.num_attention_heads
        kv_heads, head_dim = self.num_key_value_heads or heads, self.head_dim or hidden // heads
        if heads % kv_heads:
            raise LayoutError(
                f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}): check the config"
            )
        q, kv = heads * head_dim, kv_heads * head_dim
        attention = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
        flagged = self.attention_bias and model_type in ("llama", "qwen3")
        layer: Shapes = {}
        for letter, matrix in attention.items():
            layer[f"self_attn.{letter}_proj.weight"] = matrix
            if flagged or (model_type == "qwen2" and letter != "o"):
                layer[f"self_attn.{letter}_proj.bias"] = matrix[:1]
        for name, shape in self._mlp("mlp", self.intermediate_size).items():
            layer[name] = shape
            if self.mlp_bias and model_type == "llama":
                layer[name.removesuffix("weight") + "bias"] = shape[:1]
        if model_type == "qwen3":
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (head_dim,)
        layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (hidden,)
        shapes: Shapes = {"model.embed_tokens.weight": (self.vocab_size, hidden)}
        for index in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (self.vocab_size, hidden)}

    def _mlp(self, prefix: str, width: int, parts: str = "gate_proj up_proj down_proj") -> Shapes:
        gate, up, down = (f"{prefix}.{part}.weight" for part in parts.split())
        return {
            gate: (width, self.hidden_size),
            up: (width, self.hidden_size),
            down: (self.hidden_size, width),
        }

    def _route(self, shapes: Shapes, layer: int, block: str, count: int, width: int, *parts: str) -> None:
        """Put a router and experts in place of a layer's MLP."""
        if 3 * count * self.num_hidden_layers > _MAX_TENSORS:
            raise LayoutError(f"{count} experts in {self.num_hidden_layers} layers are too many; check both")
        for name in self._mlp(f"model.layers.{layer}.mlp", 0):
            del shapes[name]
        shapes[f"model.layers.{layer}.{block}.gate.weight"] = (count, self.hidden_size)
        for expert in range(count):
            shapes |= self._mlp(f"model.layers.{layer}.{block}.experts.{expert}", width, *parts)


class Mixtral(Dense, kw_only=True):
    num_local_experts: Size

    def shapes(self) -> Shapes:
        shapes = self._like("mistral")
        for layer in range(self.num_hidden_layers):
            self._route(
                shapes, layer, "block_sparse_moe", self.num_local_experts, self.intermediate_size, "w1 w3 w2"
            )
        return shapes


class Qwen3Moe(Dense, kw_only=True):
    moe_intermediate_size: Size
    num_experts: Size | None = None
    num_local_experts: Size | None = None  # as transformers 5 writes it
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def shapes(self) -> Shapes:
        if not (count := self.num_experts or self.num_local_experts):
            raise LayoutError("it lacks num_experts")
        shapes = self._like("qwen3")
        for layer in range(self.decoder_sparse_step - 1, self.num_hidden_layers, self.decoder_sparse_step):
            if layer not in (self.mlp_only_layers or ()):
                self._route(shapes, layer, "mlp", count, self.moe_intermediate_size)
        return shapes


class DeepseekV3(Dense, kw_only=True):
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count
    first_k_dense_replace: Count
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size

    def shapes(self) -> Shapes:
        shapes = {name: shape for name, shape in self._like("mistral").items() if ".self_attn." not in name}
        for layer in range(self.num_hidden_layers):
            prefix = f"model.layers.{layer}"
            shapes |= {f"{prefix}.self_attn.{name}": shape for name, shape in self._attention().items()}
            if layer >= self.first_k_dense_replace:
                self._route(shapes, layer, "mlp", self.n_routed_experts, self.moe_intermediate_size)
                shapes[f"{prefix}.mlp.gate.e_score_correction_bias"] = (self.n_routed_experts,)
                shared = self.n_shared_experts * self.moe_intermediate_size
                shapes |= self._mlp(f"{prefix}.mlp.shared_experts", shared)
        return shapes

    def _attention(self) -> Shapes:
        hidden, heads, rank = self.hidden_size, self.num_attention_heads, self.q_lora_rank
        queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        shapes: Shapes = {
            "kv_a_proj_with_mqa.weight": (self.kv_lora_rank + self.qk_rope_head_dim, hidden),
            "kv_a_layernorm.weight": (self.kv_lora_rank,),
            "kv_b_proj.weight": (heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank),
            "o_proj.weight": (hidden, heads * self.v_head_dim),
        }
        if rank is None:
            shapes["q_proj.weight"] = (queries, hidden)
        else:
            shapes["q_a_proj.weight"], shapes["q_b_proj.weight"] = (rank, hidden), (queries, rank)
            shapes["q_a_layernorm.weight"] = (rank,)
        for module in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj") if self.attention_bias else ():
            if weight := shapes.get(f"{module}.weight"):
                shapes[f"{module}.bias"] = weight[:1]
        return shapes


# With the defaults in which transformers differs from Llama's.
_BY_MODEL_TYPE: dict[str, tuple[type[Dense], dict[str, int]]] = {
    "llama": (Dense, {}),
    "mistral": (Dense, {"num_key_value_heads": 8}),
    "qwen2": (Dense, {"num_key_value_heads": 32}),
    "qwen3": (Dense, {"num_key_value_heads": 32, "head_dim": 128}),
    "mixtral": (Mixtral, {"num_key_value_heads": 8}),
    "qwen3_moe": (Qwen3Moe, {"num_key_value_heads": 4}),
    "deepseek_v3": (DeepseekV3, {}),
    "kimi_k2": (DeepseekV3, {}),
}


def known(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _BY_MODEL_TYPE


def general(config: Mapping[str, Any]) -> General:
    return msgspec.convert(config, General, strict=False)


def shapes(config: Mapping[str, Any]) -> tuple[Shapes, Dense]:
    if not known(config):
        found = (
            f"its model_type is {config['model_type']!r}"
            if "model_type" in config
            else "it has no model_type"
        )
        raise LayoutError(
            f"{found}, and shapes follow from a config only for {', '.join(_BY_MODEL_TYPE)}; "
            "give the model's safetensors files, or its folder"
        )
    schema, defaults = _BY_MODEL_TYPE[config["model_type"]]
    checked = msgspec.convert({**defaults, **config}, schema, strict=False)
    return checked.shapes(), checked
