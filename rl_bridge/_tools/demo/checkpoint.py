"""Finds, checks and loads what `--model` names."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ... import models
from ...models import check_decodable
from .job import DemoError

_REMEDY = "--model takes a Hugging Face name, or a folder with config.json, a tokenizer and safetensors."


def find(model: str) -> tuple[str, Any]:
    """The model's folder and its tokenizer. A hub name is downloaded once its config has been accepted."""
    try:
        local = Path(model).expanduser()
        if local.is_dir():
            model = str(local)
            if not (local / "config.json").is_file():
                raise FileNotFoundError("the folder has no config.json")
        elif local.exists() or model.startswith(("/", ".", "~")):
            raise FileNotFoundError("there is no such folder")
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        check_decodable(config)
        models.layout(config)
        folder = model
        if not local.is_dir():
            wanted = ["*.json", "*.txt", "*.model", "model*.safetensors"]
            folder = snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"])
        if not any(Path(folder).glob("*.safetensors")):
            raise FileNotFoundError("it has no safetensors weights")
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
