"""What `--weight-transfer-config '{"backend": "rl_bridge"}'` selects, as frameworks that name a backend do."""

from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("push with rl_bridge.vllm.Replicas, from the version of rl-bridge that the server has")


class IdleTransferEngine(WeightTransferEngine):  # type: ignore[misc]
    """Pushes go through `collective_rpc`: vLLM's update calls differ by version, and return no worker's answer."""

    parse_init_info = init_transfer_engine = receive_weights = _refuse
    start_weight_update = finish_weight_update = trainer_send_weights = _refuse

    def shutdown(self) -> None:
        pass
