"""Installs an engine or an RL framework, rl-bridge and the tests' model into the environment that runs this."""

import subprocess
import sys
from importlib import metadata

ENGINES = {"vllm": "vllm==0.36.0", "vllm-oldest": "vllm==0.24.0", "sglang": "sglang==1.0.1"}
FRAMEWORKS = {
    "trl": "trl==1.20.0 vllm==0.35.0 deepspeed==0.20.4 ninja peft",
    "verl": "verl==0.9.1 cachetools fastapi pillow pyzmq uvicorn",
}
# SGLang's GPU kernels and tools, which a CPU neither needs nor can import.
LEFT_OUT = """cuda-toolkit flashinfer humming kernels modelscope nvidia-cutlass nvidia-mathdx nvshmem py-spy quack
    sgl- sglang-kernel tilelang tml- torch_memory"""


def install(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *arguments], check=True)


packages = (ENGINES | FRAMEWORKS)[sys.argv[1]].split()
if sys.argv[1] == "sglang":
    install("--no-deps", *packages)
    wanted = [line for line in metadata.requires("sglang") if "extra ==" not in line]
    packages = [line for line in wanted if not line.startswith(tuple(LEFT_OUT.split()))]
install(*packages, "hypothesis", "pytest", "pytest-timeout", "ray", "--editable", ".")
# The tests have no network.
download = (
    "from huggingface_hub import snapshot_download as get; get(sys.argv[1], allow_patterns=sys.argv[2:])"
)
files = "*.json", "*.txt", "model.safetensors"
subprocess.run(
    [sys.executable, "-c", f"import sys; {download}", "HuggingFaceTB/SmolLM2-135M-Instruct", *files],
    check=True,
)
