"""Layouts of Hugging Face models at any degrees, views of fused tensors, a small generator, and a trainable model."""

from resilience._collectives import CollectiveError, Collectives

from ._catalogue import Catalogue, catalogue
from ._generator import Generator
from ._layout import Layout, layout
from ._modules import check_decodable
from ._parts import Part, fused, interleaved_qkv, padded_vocab, unpack_experts
from ._plans import Cut, Section
from ._training import splits, trainable

__all__ = [
    "Catalogue",
    "CollectiveError",
    "Collectives",
    "Cut",
    "Generator",
    "Layout",
    "Part",
    "Section",
    "catalogue",
    "check_decodable",
    "fused",
    "interleaved_qkv",
    "layout",
    "padded_vocab",
    "splits",
    "trainable",
    "unpack_experts",
]
