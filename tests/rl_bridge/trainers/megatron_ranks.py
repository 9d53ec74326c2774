"""What the ranks of test_megatron.py run: the real Megatron-Core, with its schedules and optimizer, on the CPU."""

import ast
import contextlib
import functools
import gc

import pytest
import torch
import torch.distributed as dist
import transformers
from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import grouped_gemm_util, moe_utils
from torch.overrides import TorchFunctionMode

from rl_bridge import LayoutError, megatron
from rl_bridge.blocking import Coordinator, Publisher, Subscriber
from tests import ROOT
from tests.docs import pages
from tests.ranks import shared_url
from tests.rl_bridge.models import sweep

TOKENS = torch.tensor([[1, 5, 0, 52, 4, 27, 5, 40]])
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "vocab_size": 53,
    "rms_norm_eps": 1e-6,
    "experts_implementation": "eager",
    "num_experts_per_tok": 2,
}
SPARSE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 12}
SHARED = SPARSE | {
    "moe_layer_freq": [0, 1, 1, 1],
    "moe_shared_expert_intermediate_size": 12,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "qk_layernorm": True,
}
HF_SHARED = {"n_routed_experts": 4, "moe_intermediate_size": 12, "first_k_dense_replace": 1, "n_group": 1}
HF_SHARED |= {"topk_group": 1, "routed_scaling_factor": 1.0}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "v_head_dim": 6}
# The same model in transformers' words and in Megatron's.
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, {}),
    "qwen2": ({}, {"add_qkv_bias": True}),
    "qwen3": ({}, {"qk_layernorm": True}),
    "mixtral": ({"num_local_experts": 4, "intermediate_size": 12}, SPARSE),
    "qwen3_moe": (
        {"num_experts": 4, "moe_intermediate_size": 12, "norm_topk_prob": True},
        SPARSE | {"qk_layernorm": True},
    ),
    "glm4_moe": (HF_SHARED | {"attention_bias": True, "use_qk_norm": True}, SHARED | {"add_qkv_bias": True}),
    "deepseek_v3": (
        HF_SHARED | LATENT | {"qk_nope_head_dim": 2, "qk_rope_head_dim": 4, "num_key_value_heads": 8},
        SHARED
        | LATENT
        | {"qk_head_dim": 2, "qk_pos_emb_head_dim": 4, "num_query_groups": 8, "rope_type": "rope"},
    ),
    "qwen2_moe": (
        {
            "num_experts": 4,
            "moe_intermediate_size": 12,
            "shared_expert_intermediate_size": 12,
            "norm_topk_prob": True,
        },
        SPARSE
        | {"add_qkv_bias": True, "moe_shared_expert_intermediate_size": 12, "moe_shared_expert_gate": True},
    ),
}
(_EXAMPLE,) = (s.code for s in pages.samples(ROOT / "docs/trainers.md") if "names=names" in s.code)
QWEN2_MOE = ast.literal_eval(ast.parse(_EXAMPLE).body[0].value)
for family in FAMILIES:  # before the fork, so that it is imported once
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]


class CudaIsTheCpu(TorchFunctionMode):
    """Megatron names the device "cuda" outright."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.type and len(args) == 1:
            return func(*args).replace("torch.", "torch.cuda.")
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


class Attention(torch.nn.Module):
    """Megatron's own kernel for latent attention is Transformer Engine's. It has no weights."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        inputs = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        found = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=self.scale)
        return found.permute(2, 0, 1, 3).flatten(2)


def spec(config, stage, fused_norms):
    """The local layers. With `fused_norms`, their norms are described as Transformer Engine's would be."""
    block = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
    for parts in (layer.submodules for layer in block.layer_specs):
        if config.multi_latent_attention:
            parts.self_attention.submodules.core_attention = Attention
        if fused_norms:
            parts.sharded_state_dict_keys_map = {
                "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
                "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
            }
    return block


torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
# Megatron uses these names even where it has failed to import them from Transformer Engine.
moe_utils.te_general_gemm = None
multi_latent_attention.TELinear = type("Absent", (), {})
grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None  # only a forward pass needs its kernels
CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


def forget_groups():
    """Megatron leaves its groups alive, and each has a thread that wakes a hundred times a second."""
    parallel_state.destroy_model_parallel()
    dist.barrier()
    for group in dist.distributed_c10d._world.pg_map.keys() - {dist.group.WORLD}:
        dist.destroy_process_group(group)
    gc.collect()  # the last model holds some of them


def build(family, tp=1, pp=1, vp=None, ep=1, etp=None, overlap=False, fused_norms=False, **more):
    """The config in transformers' words, and this rank's chunks in Megatron's DistributedDataParallel."""
    theirs, ours = FAMILIES[family]
    hf_config = transformers.AutoConfig.for_model(family, **SIZES | theirs)
    hf_config.rope_parameters["rope_theta"] = 10000
    degrees = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    forget_groups()
    parallel_state.initialize_model_parallel(**degrees, create_gloo_process_groups=False)
    options = {"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 8}
    options |= {
        "num_query_groups": 2,
        "kv_channels": 4,
        "normalization": "RMSNorm",
        "layernorm_epsilon": 1e-6,
    }
    options |= {
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
    }
    options |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.3}
    options |= {"use_cpu_initialization": True, "pipeline_dtype": torch.float32}
    config = (MLATransformerConfig if "q_lora_rank" in ours else TransformerConfig)(
        **options | degrees | ours | more, finalize_model_grads_func=distributed.finalize_model_grads
    )
    wrapping = distributed.DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_param_gather=overlap, overlap_grad_reduce=overlap
    )
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    chunks = []
    for stage in range(vp) if vp else [None]:
        model = GPTModel(
            config,
            spec(config, stage, fused_norms),
            vocab_size=80,  # padded, so that the last of four ranks has only padding
            max_sequence_length=8,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=hf_config.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_percent=0.5 if family == "glm4_moe" else 1.0,
            vp_stage=stage,
        )
        for layer in model.decoder.layers:
            layer.mlp.training = tp == 1  # or experts insist on sequence parallelism, whose norms need Apex
        random = torch.Generator().manual_seed(0)
        for name, tensor in model.state_dict().items():  # Norms start as ones and biases as zeros.
            if "_extra_state" not in name and tensor.ndim == 1:
                tensor.add_(torch.randn(tensor.shape, generator=random), alpha=0.2)
        chunks.append(distributed.DistributedDataParallel(config, wrapping, model))
    return hf_config, chunks


def run(chunks, *, forward_only):
    """Megatron's own schedule. The last stage gets the logits."""
    logits = []

    def forward(_, model):
        mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
        output = model(TOKENS, torch.arange(8)[None], mask, runtime_gather_output=True)
        return output, lambda found: (logits.append(found.detach().clone()) or found.square().mean(), {})

    pipeline_parallel.get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None] * len(chunks) if len(chunks) > 1 else None,
        model=chunks,
        num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
        seq_length=8,
        micro_batch_size=1,
        forward_only=forward_only,
    )
    return logits[0][..., :53] if logits else None


def stepper(chunks):
    adam = optimizer.get_megatron_optimizer(
        optimizer.OptimizerConfig(lr=0.02, clip_grad=0.0, use_distributed_optimizer=True),
        chunks,
        use_gloo_process_groups=False,
    )

    def step():
        for chunk in chunks:
            chunk.zero_grad_buffer()
        adam.zero_grad()
        run(chunks, forward_only=False)
        assert adam.step()[0]

    return step


def logits_match(family, options):
    """After each of two optimizer steps. Returns the largest error, and how far the second step moved the logits."""
    rank, errors, seen = dist.get_rank(), [], []
    with CudaIsTheCpu():
        hf_config, chunks = build(family, **options)
        step = stepper(chunks)
    weights = megatron.shards(chunks, hf_config, names=QWEN2_MOE if family == "qwen2_moe" else None)
    serving = transformers.AutoModelForCausalLM.from_config(hf_config).eval()
    with shared_url() as url, contextlib.ExitStack() as stack:
        publisher = stack.enter_context(Publisher(url, rank=rank, world_size=4))
        subscriber = stack.enter_context(Subscriber(url, serving)) if rank == 3 else None
        for version in 1, 2:
            with CudaIsTheCpu():
                step()
            if options.get("overlap"):
                for stale in weights, megatron.shards(chunks[0].module, hf_config):
                    with pytest.raises(LayoutError, match=r"has not gathered.*start_param_sync"):
                        publisher.publish(stale, version)
                chunks[0].start_param_sync(force_sync=version == 1)  # The second is still in flight.
            publisher.publish(weights, version)
            with CudaIsTheCpu(), torch.no_grad():
                seen.append(run(chunks, forward_only=True))
            if subscriber:
                assert subscriber.sync(timeout=60) == version
                errors.append((serving(TOKENS).logits - seen[-1]).abs().max().item())
            dist.barrier()
    return (max(errors), (seen[0] - seen[1]).abs().max().item()) if subscriber else None


def narrowed():
    """Into a bf16 model that keeps its routers in float32, as `from_pretrained` leaves it."""
    with CudaIsTheCpu():
        hf_config, [wrapped] = build("glm4_moe")
    weights, router = megatron.shards(wrapped, hf_config), wrapped.module.decoder.layers[1].mlp.router
    kept = {"weight": router.weight, "e_score_correction_bias": router.expert_bias}
    for form in weights, {**weights}, iter(weights.items()):
        serving = {f"model.layers.1.mlp.gate.{name}": torch.zeros_like(t) for name, t in kept.items()}
        sweep.sync(form, serving, dtype=torch.bfloat16)
        assert all(map(torch.equal, serving.values(), kept.values()))
    with pytest.raises(LayoutError, match="narrowed from float32"):
        sweep.sync(weights, {"model.norm.weight": torch.zeros(16)}, dtype=torch.bfloat16)


def refusals():
    with CudaIsTheCpu():
        hf_config, [wrapped] = build("qwen3", tp=2)
    model, config = wrapped.module, functools.partial(transformers.AutoConfig.for_model, **SIZES)
    with Coordinator() as coordinator, Publisher(coordinator.url, rank=0, world_size=1) as publisher:
        for weights in model, wrapped, [wrapped], model.named_parameters():
            with pytest.raises(LayoutError, match=r"rl_bridge\.megatron\.shards\(model, hf_config\)"):
                publisher.publish(weights, 1)
    for other, message in [
        (config("llama"), r"'decoder.layers.0.self_attention.q_layernorm.weight' has no known name"),
        (config("gemma2"), "known for llama, .* not for 'gemma2'"),
        (
            config("qwen3", num_key_value_heads=4),
            "num_query_groups=2, but hf_config has num_key_value_heads=4",
        ),
        (
            config("glm4_moe", n_routed_experts=4),
            "num_moe_experts=None, but hf_config has n_routed_experts=4",
        ),
        (config("qwen3", intermediate_size=8), r"gate_proj.weight' of shape \(24, 16\), but .* \(8, 16\)"),
        (config("qwen3", vocab_size=81), "80 rows.*vocab_size"),
    ]:
        with pytest.raises(LayoutError, match=message):
            megatron.shards(model, other)
    norms = {f"self_attention.{x}_layernorm": f"self_attn.{x}_norm" for x in "qk"}
    with pytest.raises(LayoutError, match=r"q_norm.weight' of shape .* no such tensor"):
        megatron.shards(model, config("llama"), names=norms)
    with pytest.raises(TypeError, match=r"GPTModel .* not TransformerBlock"):
        megatron.shards(model.decoder, hf_config)
    assert "lm_head.weight" not in megatron.shards(model, hf_config, names={"output_layer": None})

    weights, norm = megatron.shards(model, hf_config), model.decoder.final_layernorm.weight
    norm.data = torch.full_like(norm, 7)  # as after offloading
    assert dict(weights)["model.norm.weight"][0].tensor.eq(7).all()
    norm.__fsdp_param__ = True  # Megatron's FSDP needs a GPU, so this is only its mark.
    with pytest.raises(LayoutError, match=r"final_layernorm.weight' is quantised or sharded by FSDP"):
        megatron.shards(model, hf_config)
    del norm.__fsdp_param__
    norm.__class__ = type("Float8Tensor", (torch.nn.Parameter,), {})  # in place of Transformer Engine's
    with pytest.raises(LayoutError, match=r"it is a Float8Tensor.*fp8_param_gather"):
        megatron.shards(model, hf_config)
    norm.__class__ = torch.nn.Parameter
    model.config.bf16 = True
    narrow = megatron.shards(Float16Module(model.config, model), hf_config)
    assert narrow["lm_head.weight"][0].tensor.dtype == torch.bfloat16
    model.config.layernorm_zero_centered_gamma = True
    with pytest.raises(LayoutError, match="layernorm_zero_centered_gamma"):
        megatron.shards(model, hf_config)
    with CudaIsTheCpu():
        hf_config, chunks = build("mixtral", moe_grouped_gemm=True)
    with pytest.raises(LayoutError, match=r"only by a copy.*legacy GroupedMLP"):
        megatron.shards(chunks, hf_config)
