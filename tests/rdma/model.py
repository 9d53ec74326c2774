"""Prints the path of SmolLM2's weights, downloaded if need be, since the guest has no network."""

from huggingface_hub import hf_hub_download

if __name__ == "__main__":
    print(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
