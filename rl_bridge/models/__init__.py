"""Layouts of Hugging Face models at any degrees, views of fused tensors, a small generator, and a trainable model."""

from resilience._collectives import CollectiveError, Collectives

from ._generator import Generator
from ._layout import Layout, layout
from ._modules import check_decodable
from ._parts import Part, fused, interleaved_qkv, padded_vocab, unpack_experts
from ._training import splits, trainable

__all__ = [
    "CollectiveError",
    "Collectives",
    "Generator",
    "Layout",
    "Part",
    "check_decodable",
    "fused",
    "interleaved_qkv",
    "layout",
    "padded_vocab",
    "splits",
    "trainable",
    "unpack_experts",
]
