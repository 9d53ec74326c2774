"""How an SGLang scheduler reloads its models."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import CheckWeightsReqOutput
from sglang.srt.runtime_context import get_exec, get_parallel

from .._engines import Engine, Model
from ._plugin import SglangAttachment


def reply(answer: str) -> Any:
    """Only a group's first rank is heard. SGLang joins the groups' messages with bars, so JSON must have none."""
    answers = control_request_all_gather_object(answer.replace("|", "\\u007c"))
    return CheckWeightsReqOutput(success=True, message=" | ".join(answers))


class SglangModel(Model):
    """How one SGLang model loads its weights."""

    in_place = True

    def __init__(self, runner: Any, main: Any) -> None:
        config = runner.model_config
        self.module, self._updater = runner.model, runner.weight_updater
        self.ties_head = any(
            getattr(part, "tie_word_embeddings", False) for part in (config.hf_config, config.hf_text_config)
        )
        self.shares_checkpoint = config.model_path == main.model_config.model_path
        if rejection := self._updater.load_rejection("a push from rl-bridge"):
            raise RuntimeError(rejection)
        for name, layer in self.module.named_modules():
            method, weight = getattr(layer, "quant_method", None), layer._parameters.get("weight")
            if (
                method
                and weight is not None
                and weight.itemsize == 1
                and not hasattr(weight, "weight_loader")
            ):
                raise RuntimeError(
                    f"SGLang cannot load {name!r} again, since {type(method).__name__} has replaced its weight; "
                    "serve a block-wise FP8 checkpoint, or one that is not quantised"
                )

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        scope: contextlib.AbstractContextManager[object] = self._updater.weight_scope()
        return scope

    def begin(self) -> None:
        self._updater.begin_weight_update()

    def finish(self, weights: list[tuple[str, torch.Tensor]], settled: Collection[str]) -> None:
        if weights:  # in one call, or the halves of a fused tensor may miss each other
            with self._updater.weight_scope():
                self.module.load_weights(iter(weights))
        # `load_weights` derives tensors by itself, and all that it derives from has gone through it.
        if error := self._updater.end_weight_update(run_post_load=not weights):
            raise RuntimeError(error)


class SglangEngine(Engine):
    """An SGLang scheduler's models, for the shared worker."""

    def __init__(self, attachment: SglangAttachment, updater: Any) -> None:
        self._attachment, self._updater = attachment, updater
        self._main = updater.tp_worker.model_runner

    def models(self) -> list[Model]:
        if get_exec().moe.enable_eplb:
            raise RuntimeError(
                "enable_eplb moves experts between workers, so a push cannot be planned; turn it off"
            )
        runners = [runner for _, runner in self._updater._select_runners()]
        if getattr(self._updater.draft_worker, "_draft_weight_update_error", None):
            runners = runners[:1]
        return [SglangModel(runner, self._main) for runner in runners]

    def asleep(self) -> frozenset[str]:
        return frozenset(self._updater.offload_tags)

    def lost(self, parameter: str) -> bool:
        return self._attachment.discarded or self._main.load_config.load_format == "dummy"

    def details(self) -> dict[str, Any]:
        parallel = get_parallel()
        return {"workers": parallel.tp_size * parallel.dp_size, "stages": parallel.pp_size}

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self._updater.scheduler.wait_for_launched_forward()
        if not self._updater.flush_cache(empty_cache=False):
            raise RuntimeError("its prefix cache could not be flushed, since requests are still running")
        yield
        if self._main.device != "cpu":
            torch.accelerator.synchronize()
