"""A Gloo group of real processes that run a test's functions."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import traceback

import psutil
import torch.distributed as dist

from rl_bridge.blocking import Coordinator
from tests.procs import Child


@contextlib.contextmanager
def gloo_ranks(module, world_size, store, **env):
    """Yields `run(name, *args)`, which calls a function of `module` on each rank. Only the ranks import it."""
    first = Child(_fork, module, world_size, store, env={"GLOO_SOCKET_IFNAME": "lo", **env})

    def run(name, *args):
        results = first.ask((name, args), timeout=150)
        if isinstance(results, str):
            raise AssertionError(f"{name}{args} failed:\n{results}")
        return results

    try:
        yield run
    finally:
        for process in psutil.Process(first.pid).children():
            process.kill()
        first.kill()


@contextlib.contextmanager
def shared_url():
    """On the ranks: a coordinator for all of them."""
    with contextlib.ExitStack() as stack:
        url = [stack.enter_context(Coordinator()).url if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(url)
        yield url[0]
        dist.barrier()


def _fork(parent, module, world_size, store):
    functions = vars(importlib.import_module(module))  # once, before the fork
    gc.freeze()  # DeepSpeed collects garbage at every turn, and each rank would copy the whole heap
    context, pipes = multiprocessing.get_context("fork"), []
    for rank in range(world_size):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, functions, rank, world_size, store)).start()
        theirs.close()
        pipes.append(ours)
    while True:
        call, results = parent.recv(), {}
        for pipe in pipes:
            pipe.send(call)
        failure = None
        # After one rank's failure the others may wait for it for good.
        while not failure and (waiting := [pipe for pipe in pipes if pipe not in results]):
            pipe = multiprocessing.connection.wait(waiting)[0]
            failure, results[pipe] = pipe.recv()
        parent.send(failure or [results[pipe] for pipe in pipes])


def _serve(pipe, functions, rank, world_size, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world_size)
    while True:
        name, args = pipe.recv()
        try:
            pipe.send((None, functions[name](*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
