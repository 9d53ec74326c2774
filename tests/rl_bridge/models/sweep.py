"""Syncs a tiny random model of every causal and image-text architecture with what `save_pretrained` writes.

python -m tests.rl_bridge.models.sweep [MODEL_TYPE...]
"""

import collections
import multiprocessing
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto as auto

from rl_bridge import LayoutError, blocking, models

_MAX_ELEMENTS = 12_000_000
# The first pattern that matches a field of a config gives its largest value.
_LIMITS = {
    r"(_id|_index|_idx)$": 3,
    r"vocab": 80,
    r"(key_value|kv|key|query_groups)_?(heads?)?$": 2,
    r"heads?$": 4,
    r"head_(dim|size)|kv_channels|d_kv|rotary_dim": 8,
    r"per_tok|top_?k|moe_k$|groups?$|first_k_dense|dense_layers|shared_experts|kv_shared": 1,
    r"experts?$": 4,
    r"layers?$|depth$|blocks$": 4,
    r"intermediate|ffn|inner|d_ff|dff|mlp_dim|rank$": 24,
    r"size|dim|embd|d_model|width|channels|position|n_ctx|length|features|embeddings": 32,
}
# What some default configs leave unset, though their model needs it.
_REQUIRED = r"^(head_dim|num_key_value_heads|n_\w+_experts|num_experts_per_tok)$"
_KEEP = (
    None,
    "layers?$|depth",
    "layers?$|depth|head|group|patch|image_size",
    "layers?$|depth|index_|codebook",
    "layers?$|depth|head_dim|index_",
    "head|hidden_size|embed_dim|group",
)
# For the text config, where the rules above give no valid one.
_FIELDS = {
    "ernie4_5_vl_moe": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"expand": 1},
    "reformer": {"is_decoder": True},
}


def shrunk(config, keep=None):
    """The fields of a config with smaller sizes, but for those whose name matches `keep`."""
    fields, layers = {}, config.get("num_hidden_layers")
    for key, value in config.items():
        limit = next((n for pattern, n in _LIMITS.items() if re.search(pattern, key)), None)
        if value is None and re.search(_REQUIRED, key):
            value = limit
        if isinstance(value, dict):
            value = shrunk(value, keep) if all(isinstance(k, str) for k in value) else value
        elif keep and re.search(keep, key):
            pass
        elif type(value) is int and limit:
            value = min(value, limit)
        elif isinstance(value, list):
            if "intermediate" in key:
                value = [min(size, limit) for size in value]
            if len(value) == layers and layers > 4 and not (keep and re.search(keep, "layers")):
                value = value[:3] + value[-1:]  # The last is often of another kind.
        fields[key] = value
    if config.get("num_key_value_heads", 0) == config.get("num_attention_heads"):
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if "mamba_expand" in fields:
        fields["mamba_d_head"] = "auto"
    return fields


def tiny(model_type):
    """With random values everywhere. Raises the last error if no way of shrinking it gives a model."""
    default = transformers.AutoConfig.for_model(model_type)
    kind = transformers.AutoModelForCausalLM
    if model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        kind = transformers.AutoModelForImageTextToText
    for keep in _KEEP:
        try:
            fields = shrunk(default.to_dict(), keep)
            (fields.get("text_config") or fields).update(_FIELDS.get(model_type, {}))
            config = type(default).from_dict(fields)
            with torch.device("meta"):
                size = sum(t.numel() for t in kind.from_config(config).state_dict().values())
            if size > _MAX_ELEMENTS:
                raise ValueError(f"it still has {size:,} elements")
            return scrambled(kind.from_config(config))
        except Exception as error:
            failure = error
    raise failure


def scrambled(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    return model


def sync(source, destination, **options):
    with (
        blocking.Coordinator() as coordinator,
        blocking.Subscriber(coordinator.url, destination) as subscriber,
        blocking.Publisher(coordinator.url, rank=0, world_size=1, **options) as publisher,
    ):
        publisher.publish(source, 1)
        subscriber.sync(timeout=60)


def assert_equal(found, expected):
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())[:4]
    wrong = [name for name in expected if not torch.equal(found[name], expected[name])]
    assert not wrong, wrong[:4]


def saved(model, folder):
    model.save_pretrained(folder)
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def check(model, files):
    """A LayoutError is a refusal, and an AssertionError a wrong result."""
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for source in model, model.state_dict():
        sync(source, destination := {name: torch.zeros_like(tensor) for name, tensor in files.items()})
        assert_equal(destination, files)
    for destination in model, model.state_dict():
        scrambled(model)
        sync(files, destination)
        assert_equal(model.state_dict(), state)


def check_layout(config, files):
    """Three ranks have every element of every saved tensor."""
    ranks = [models.layout(config, rank, 3) for rank in range(3)]
    for name, tensor in files.items():
        held = torch.zeros(tensor.shape, dtype=torch.bool)
        for part in (layout.get(name) for layout in ranks):
            assert part is not None, name
            assert part.global_shape == tensor.shape, name
            for box in part.boxes:
                held[tuple(slice(o, o + n) for o, n in zip(box.offset, box.shape, strict=True))] = True
        assert held.all(), name


def outcome(model_type):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            files = saved(model := tiny(model_type), folder)
        except Exception as error:
            return "not built", repr(error)
        try:
            check(model, files)
            check_layout(model.config, files)
        except LayoutError as error:
            return "refused", str(error)
        except Exception as error:
            return "WRONG", repr(error)
    return "exact", ""


def main(types):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    types = types or sorted(
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    with tempfile.TemporaryDirectory() as folder:
        saved(tiny("llama"), folder)  # so that the children need not import what it takes
    counts = collections.Counter()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=20) as pool:
        for model_type, (verdict, detail) in zip(types, pool.imap(outcome, types), strict=True):
            counts[verdict] += 1
            print(f"{model_type:32}{verdict:10}{' '.join(detail.split())[:240]}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {v}" for v, n in counts.most_common()))
    return counts["WRONG"] or counts["exact"] < 0.95 * (counts["exact"] + counts["refused"])


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
