"""vLLM's CUDA wheel on a CPU: this `Worker`, with TRITON_INTERPRET=1.

Only the compiled CPU kernels that the wheel lacks are replaced.
"""

from vllm.v1.worker import cpu_worker  # isort: skip

import torch
import torch.nn.functional as F
import vllm._cpu_ops as ops
import vllm.model_executor.layers.utils
import vllm.model_executor.layers.vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.sample.ops import topk_topp_sampler as topk

from .vllm_probes import Probes


class Worker(Probes, cpu_worker.CPUWorker):
    pass


def _nothing(*args, **kwargs):
    pass


def _plain_linear(layer, remove_weight):
    layer.cpu_linear = F.linear


def _store(key, value, key_cache, value_cache, slots, isa, **scales):
    """The caches are [block, head, position, channel]."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    size = key_cache.shape[2]
    block, position = slots[tokens] // size, slots[tokens] % size
    key_cache[block, :, position], value_cache[block, :, position] = key[tokens], value[tokens]


def _attend(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    block_table,
    scale,
    causal,
    sliding_window,
    alibi_slopes,
    softcap,
    s_aux,
    **unused,
):
    assert (causal, alibi_slopes, bool(softcap), s_aux) == (True, None, False, None)
    starts = query_start_loc.tolist()
    for start, stop, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        blocks = blocks[: -(-length // key_cache.shape[2])]
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        behind = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        mask = (behind >= 0) & (behind < (sliding_window if sliding_window > 0 else length))
        q = query[start:stop].transpose(0, 1)[None]
        output[start:stop] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)[
            0
        ].transpose(0, 1)


def _pack(weight, isa):
    """Like the real packing it reorders the weight, so a reload that skips it or repeats it gives wrong tokens."""
    return weight.flip(-1)


def _experts(output, hidden, w13, w2, w13_bias, w2_bias, weights, ids, activation, isa, weigh_input):
    assert (w13_bias, w2_bias, activation, weigh_input) == (None, None, "silu", False)
    gate, up = torch.einsum("tkih,th->tki", w13.flip(-1)[ids], hidden).chunk(2, -1)
    output[:] = torch.einsum("tkhi,tki,tk->th", w2.flip(-1)[ids], F.silu(gate) * up, weights.to(hidden.dtype))


cpu_moe.cpu_prepack_moe_weight, cpu_moe.cpu_fused_moe = _pack, _experts
torch.ops._C.init_cpu_memory_env = _nothing  # NUMA binding
cpu_worker.get_worker_memory_nodes = lambda _: [0]  # or each data-parallel engine wants a NUMA node
vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm = _plain_linear
vllm.model_executor.layers.vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = _plain_linear
ops.cpu_attn_get_scheduler_metadata = _nothing
ops.cpu_attn_reshape_and_cache = _store
ops.cpu_attention_with_kv_cache = _attend
topk.apply_top_k_top_p_triton = topk.apply_top_k_top_p_cpu = lambda logits, k, p, **_: (
    topk.apply_top_k_top_p_pytorch(logits, k, p)
)
