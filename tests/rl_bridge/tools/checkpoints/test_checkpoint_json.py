"""The index and the config beside a checkpoint, as people edit them."""

import pytest
import torch
from safetensors.torch import save_file

from rl_bridge._tools.checkpoints.reading import Checkpoint
from rl_bridge._tools.plan.model import load

EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("value", "head"),
    [("true", EMBEDDING), ('"True"', EMBEDDING), ("false", None), ('"false"', None), ('"0"', None)],
)
def test_a_quoted_flag_keeps_its_meaning(tmp_path, value, head):
    save_file({EMBEDDING: torch.ones(2, 2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(f'{{"tie_word_embeddings": {value}}}')
    assert Checkpoint(str(tmp_path)).tied_head() == head


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"tie_word_embeddings": "no"}', "true or false, not 'no'"), ("[]", "one JSON object")],
)
def test_a_config_that_does_not_say_is_not_taken_for_tied(tmp_path, text, message):
    save_file({EMBEDDING: torch.ones(2, 2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Checkpoint(str(tmp_path)).tied_head()


def test_an_index_that_puts_a_tensor_in_two_files_is_refused(tmp_path):
    for value in range(2):
        save_file({"w": torch.full((2,), value)}, tmp_path / f"{value}.safetensors")
    (index := tmp_path / "INDEX.JSON").write_text(
        '{"weight_map": {"w": "0.safetensors", "w": "1.safetensors"}}'
    )
    with pytest.raises(ValueError, match="gives 'w' twice"):
        Checkpoint(str(index))


def test_a_file_without_a_suffix_is_known_by_its_content_whatever_its_headers_length(tmp_path):
    """The hub's cache has such names. The first bytes of this length are a space and a brace."""
    header = b'{"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}'.ljust(0x7B20)
    (blob := tmp_path / "5af571cb").write_bytes(len(header).to_bytes(8, "little") + header + b"\x07")
    assert list(load([str(blob)]).tensors) == ["w"]
    assert Checkpoint(str(blob)).tensors["w"].tolist() == [7]
