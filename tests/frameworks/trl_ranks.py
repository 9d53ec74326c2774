"""TRL's own trainers as ranks on a CPU, and a tiny model with a tokenizer for them."""

import os
import socket

import tokenizers
import torch
import transformers

ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "DS_BUILD_OPS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
}
IN_PLACE = (
    '--weight-transfer-config={"backend": "rl_bridge"}'  # without any, vLLM 0.35 reloads layer by layer
)
WORDS = ["<end>", "<unknown>", "good", *["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m"]]


def save_model(folder):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unknown>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def start(spawn, function, *args, ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = ENVIRONMENT | {"MASTER_PORT": str(free.getsockname()[1])}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    return [spawn(function, *args, env=shared | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(ranks)]


def parallel(kind):
    """The config's arguments. accelerate offers FSDP and DeepSpeed only on accelerators, so it is told of one."""
    if kind == "ddp":
        return {"use_cpu": True}
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()
    if kind == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1 << 16}
        automatic = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "auto")
        return {"deepspeed": {"zero_optimization": zero, "zero_allow_untested_optimizer": True, **automatic}}
    return {"fsdp": True, "fsdp_config": {"version": int(kind[-1]), "sync_module_states": False}}


def share_of_good(completions, **_):
    return [text.split().count("good") / 4 for text in completions]


def trainer_for(model, server, folder, kind, *, algorithm="GRPO", lora=False, **settings):
    import peft
    import trl
    from datasets import Dataset

    import rl_bridge.trl

    defaults = {"learning_rate": 4e-3, "lr_scheduler_type": "constant", "save_strategy": "no", "bf16": False}
    config = getattr(trl, f"{algorithm}Config")(
        output_dir=str(folder),
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=server,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=4,
        gradient_checkpointing=False,
        logging_steps=1,
        optim="adamw_torch",
        disable_tqdm=True,
        report_to="none",
        **parallel(kind) | defaults | settings,
    )
    prompts = Dataset.from_list([{"prompt": f"{a} {b}"} for a in WORDS[3:] for b in WORDS[3:]])
    adapter = peft.LoraConfig(target_modules="all-linear", lora_alpha=32) if lora else None
    synced = rl_bridge.trl.synced(getattr(trl, f"{algorithm}Trainer"), lease=30)
    return synced(model, share_of_good, config, prompts, peft_config=adapter)


def train(parent, model, server, folder, kind, options, *, sync=True, pause_at=None, resume=None):
    """For each step, the reward and how far the server's log-probabilities were from the trainer's."""
    trainer = trainer_for(model, server, folder, kind, **options)
    generation = trainer.vllm_generation
    if not sync:
        first = iter([generation.sync_weights])
        generation.sync_weights = lambda: next(first, lambda: None)()
    if pause_at is not None and trainer.accelerator.is_main_process:
        post, pauses = generation.vllm_client.session.post, {pause_at}

        def paused(*args, **kwargs):
            if trainer.state.global_step in pauses:
                pauses.clear()
                parent.send("about to ask for rollouts")
                parent.recv()
            return post(*args, **kwargs)

        def after_a_pause(push=generation.sync_weights):
            if trainer.state.global_step == pause_at + 2:
                parent.send("about to sync")
                parent.recv()
            push()

        generation.vllm_client.session.post, generation.sync_weights = paused, after_a_pause
    trainer.train(resume_from_checkpoint=resume)
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    sharded = {"fsdp2": "device_mesh", "zero3": "ds_tensor"}
    assert kind not in sharded or all(hasattr(p, sharded[kind]) for p in trainer.model.parameters())
    assert kind != "fsdp1" or isinstance(
        trainer.model_wrapped, torch.distributed.fsdp.FullyShardedDataParallel
    )
    return [step["reward"] for step in steps], [
        step.get("sampling/sampling_logp_difference/max") for step in steps
    ]
