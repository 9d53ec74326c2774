"""What the tests add to a vLLM worker."""

import copy

import torch
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model


class Probes:
    def compare(self, checkpoint, draft=""):
        """The live parameters against those of a model that vLLM's own loader builds from a checkpoint."""
        config = copy.copy(self.vllm_config)
        own = config.speculative_config.draft_model_config if draft else config.model_config
        own, config.load_config = copy.copy(own), LoadConfig()
        own.model = checkpoint
        if not draft or config.speculative_config.method == "draft_model":
            config.model_config = own
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = {}
        with set_current_vllm_config(config):
            expected = _tensors(get_model(vllm_config=config, model_config=own))
        model = self.get_draft_model() if draft else self.get_model()
        live = _tensors(model)
        return {
            "count": len(expected),
            "different": [name for name in expected | live if not _same(live[name], expected[name])],
            "addresses": [parameter.data_ptr() for parameter in live.values()],
        }

    def sleep(self, level=1):
        """A stand-in, since vLLM sleeps only on a GPU. It spoils the weights, and notices a write to them."""
        parameters = list(self.get_model().parameters())
        self._saved = [parameter.data.clone() for parameter in parameters] if level == 1 else []
        for parameter in parameters:
            parameter.data.zero_()

    def wake_up(self, tags=None):
        if self._saved is not None and (tags is None or "weights" in tags):
            parameters = list(self.get_model().parameters())
            assert not any(parameter.any() for parameter in parameters), "written while asleep"
            for parameter, saved in zip(parameters, self._saved, strict=False):
                parameter.data.copy_(saved)
            self._saved = None


def _tensors(model):
    """The parameters, and what latent attention derives from them."""
    found = {name.replace(".base_layer", ""): value for name, value in model.named_parameters()}
    for path, layer in model.named_modules():
        found |= {
            f"{path}.{name}": getattr(layer, name) for name in ("W_UK_T", "W_UV") if hasattr(layer, name)
        }
    return found


def _same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(a.float(), b.float())
