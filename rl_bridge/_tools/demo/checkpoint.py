"""Finds, checks and loads what `--model` names."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ... import models
from ..checkpoints.reading import Checkpoint, config_of
from .job import DemoError

_TOKENIZER = ("*.json", "*.txt", "*.model")
_REMEDY = "--model takes a Hugging Face name, or a folder with config.json, a tokenizer and safetensors."


def find(model: str) -> tuple[str, Any]:
    """The model's folder and its tokenizer. A hub name is downloaded once its config has been accepted."""
    try:
        models.check_decodable(config := config_of(model))
        models.layout(config)
        folder = str(Checkpoint(model, also=_TOKENIZER).folder)
        return folder, _tokenizer(folder, config.vocab_size)
    except Exception as error:  # The hub, transformers and tokenizers each have errors of their own.
        raise DemoError(f"cannot use the model {model!r}: {error}\n{_REMEDY}") from error


def _tokenizer(folder: str, vocab_size: int) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"its tokenizer is missing or unreadable ({error})") from error
    tokens = tokenizer.encode("1 + 1 =", add_special_tokens=False)
    if not tokens or max(tokens) >= vocab_size:
        raise ValueError("its tokenizer is missing, or does not fit its vocabulary")
    return tokenizer


def load_model(folder: str) -> Any:
    """In float32, so that the logits check can be tight."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:
        raise DemoError(f"cannot load the weights in {folder}: {error}") from error
    model, info = loaded
    if missing := sorted(info["missing_keys"]):  # transformers would fill them with noise.
        raise DemoError(f"the weights in {folder} lack {len(missing)} tensors, such as {missing[0]}")
    return model
