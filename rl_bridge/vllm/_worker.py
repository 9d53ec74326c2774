"""How a vLLM worker reloads its models. What a version of vLLM lacks is found out here, not from its number."""

import contextlib
import fnmatch
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import restore_layer_on_meta, to_meta_tensor
from vllm.v1.worker import gpu_worker

from .._engines import Engine, Model
from ._plugin import VllmAttachment


class VllmModel(Model):
    """How one vLLM model loads its weights."""

    def __init__(self, module: Any, config: Any, host: Any) -> None:
        self.module, self._config, self._host, self._device = module, config, host, host.device
        self.in_place = hasattr(reload, "direct") and reload.direct.reloads_directly(module)
        self.ties_head = any(
            getattr(part, "tie_word_embeddings", False) for part in (config.hf_config, config.hf_text_config)
        )
        self.shares_checkpoint = config.model == host.vllm_config.model_config.model

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """vLLM keeps a meta tensor for every parameter as it was made, with its loader."""
        stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        for layer in self.module.modules():
            live = dict(layer._parameters)
            restore_layer_on_meta(layer, get_layerwise_info(layer))
            for name, recorded in list(layer._parameters.items()):
                if recorded is not None and recorded.is_meta:
                    blank = to_meta_tensor(recorded)
                    if hasattr(blank, "weight_loader"):  # online quantisation defers the real one
                        blank.weight_loader = inspect.unwrap(blank.weight_loader, stop=_is_immediate)
                    layer._parameters[name] = stand_ins.setdefault(live.get(name, blank), blank)  # keeps ties
        with set_current_vllm_config(self._host.vllm_config):
            yield

    def begin(self) -> None:
        if self._device.type == "cpu":  # there, vLLM packs experts only while it builds their kernel
            for layer in self.module.modules():
                if type(getattr(layer, "quant_method", None)).__name__ == "UnquantizedFusedMoEMethod":
                    layer.quant_method.moe_kernel = None
        if self.in_place:
            reload.start_reload(self.module)

    def finish(self, weights: list[tuple[str, torch.Tensor]], settled: Collection[str]) -> None:
        if self.in_place:
            for name in settled:
                reload.direct.mark_loaded(self.module, name)
            if weights:
                self.module.load_weights(iter(weights))
            reload.finish_reload(self.module, self._config, self._device)
            return
        with torch.device(self._device):
            getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self.module)
            try:
                self.module.load_weights(iter(weights))
            finally:  # or its layers stay on the meta device
                if hasattr(reload, "finish_reload"):
                    reload.finish_reload(self.module, self._config, self._device)
                else:
                    reload.finalize_layerwise_reload(self.module, self._config)


def _is_immediate(loader: Any) -> bool:
    return getattr(loader, "__name__", "") != "online_process_loader"


class VllmEngine(Engine):
    """A vLLM worker's models, for the shared worker."""

    def __init__(self, attachment: VllmAttachment) -> None:
        self._attachment, self._host = attachment, attachment.host
        self._config = self._host.vllm_config

    def models(self) -> list[Model]:
        host, config = self._host, self._config
        for flag in "enable_eplb", "enable_elastic_ep":
            if getattr(config.parallel_config, flag, False):
                raise RuntimeError(
                    f"{flag} moves experts between workers, so a push cannot be planned; turn it off"
                )
        models: list[Model] = [VllmModel(host.get_model(), config.model_config, host)]
        if (draft := self._draft()) is not None:
            for flag in "draft_lm_head_quantization", "prefill_context_kv_only":
                if getattr(config.speculative_config, flag, None):
                    raise RuntimeError(
                        f"{flag} replaces the draft's weights, so a push cannot be planned; turn it off"
                    )
            models.append(VllmModel(draft, config.speculative_config.draft_model_config, host))
        for model in models:
            for layer in model.module.modules():
                if hasattr(layer, "validate_weight_reload"):
                    layer.validate_weight_reload()
        return models

    def asleep(self) -> frozenset[str]:
        return self._attachment.asleep

    def lost(self, parameter: str) -> bool:
        preserved = getattr(self._config.model_config, "sleep_preserve_parameter_names", ())
        return self._config.load_config.load_format == "dummy" or (
            self._attachment.discarded and not any(fnmatch.fnmatchcase(parameter, p) for p in preserved)
        )

    def details(self) -> dict[str, Any]:
        parallel = self._config.parallel_config
        # Such a front end reaches only some of the deployment's engines, and is a server of its own.
        partial = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
        return {"partial": bool(partial)}

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        host, runner = self._host, self._host.model_runner
        with contextlib.ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(self._config))
            if host.device.type != "cpu":  # an `LLM` in the trainer's process is called on a thread of ours
                stack.enter_context(torch.accelerator.device_index(host.device.index))
                stack.callback(torch.accelerator.synchronize)
            if cache := getattr(runner, "extensible_kv_cache", None):  # it leaves no room for a layer
                room = {"reclaimable": host._kv_cache_reclaimable, "fail_if_short": False}
                stack.enter_context(
                    gpu_worker.kv_cache_lent_for_weight_update(cache, host.get_model(), **room)
                )
            yield
            for name in "on_target_weights_replaced", "reset_encoder_cache":
                if hasattr(runner, name):
                    getattr(runner, name)()

    def _draft(self) -> Any:
        if hasattr(self._host, "get_draft_model"):
            return self._host.get_draft_model()
        return getattr(getattr(self._host.model_runner, "drafter", None), "model", None)
