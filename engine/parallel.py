"""Several processes under torchrun. With one process, everything here does nothing."""

import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from briskgpt.errors import UserError, notice
from model.build import blocks_of

SUM_SECONDS = 30.0  # for the first sum, which includes connecting
P2P_FIX = (
    "Set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 (RTX 40-series cards need both on drivers "
    "before 550.40.07), and check NCCL_SOCKET_IFNAME and the firewall between nodes."
)
_hosts: Any = None  # a gloo group for decisions, which must not wait for the GPUs


def launched() -> bool:
    """Whether torchrun started this process."""
    return "RANK" in os.environ


def nodes() -> int:
    return int(os.environ.get("GROUP_WORLD_SIZE", 1))


def active() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if active() else 0


def size() -> int:
    return dist.get_world_size() if active() else 1


def join(device: str, backend: str = "auto") -> None:
    """Meet the other processes, if torchrun started this one, and check that sums are right."""
    global _hosts
    if not launched() or active():
        return
    if backend == "nccl" and not device.startswith("cuda"):
        notice(f"backend=nccl is for GPUs: using gloo on {device}")
    if backend in ("auto", "nccl"):
        backend = "nccl" if device.startswith("cuda") else "gloo"
    if not dist.is_backend_available(backend):
        raise UserError(f"This build of torch has no backend={backend}. Use --backend=auto.")
    store, me, count = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_round_name(store, me, count), store)
    # Long enough for one process to prepare data or download a model while the rest wait.
    patience = timedelta(minutes=30)
    dist.init_process_group(backend, store=store, rank=me, world_size=count, timeout=patience)
    _hosts = dist.new_group(backend="gloo", timeout=patience)
    dist.barrier(_hosts)
    known_sum(device, 1 << 18)


def _round_name(store: Any, me: int, count: int) -> str:
    """A fresh name that all processes agree on.

    torchrun's store outlives a restart and still holds the dead processes' addresses, and nodes
    count restarts differently. So each process asks under a key that nobody has used before.
    """
    name = uuid.uuid4().hex
    if me:
        store.set(f"asks/{me}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"{name}/has/{me}", "")
        return name
    for other in range(1, count):
        while not store.check([f"{name}/has/{other}"]):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
            time.sleep(0.005)
    return name


def known_sum(device: str, length: int) -> float:
    """Add up vectors whose sum is known, under a time limit. Returns the seconds it took."""

    def give_up() -> None:
        message = f"A sum over {size()} processes hung for {SUM_SECONDS:g} s. {P2P_FIX}"
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(1)  # the main thread is stuck inside the library

    pattern = torch.arange(length, device=device).remainder(101).float()
    values = pattern * (rank() + 1)
    values[-1].item()
    timer = threading.Timer(SUM_SECONDS, give_up)
    timer.start()
    try:
        start = time.perf_counter()
        dist.all_reduce(values)
        values[-1].item()
        seconds = time.perf_counter() - start
    finally:
        timer.cancel()
    if not values.equal(pattern * (size() * (size() + 1) // 2)):
        raise UserError(f"A sum over {size()} processes came out wrong. {P2P_FIX}")
    return seconds


@contextmanager
def together() -> Iterator[None]:
    """End the processes together, and explain in a line when one of them has gone."""
    try:
        yield
        if active():
            dist.barrier(_hosts)
            dist.destroy_process_group()
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise UserError(
            f"Process {rank()} lost the others ({str(error).splitlines()[0]:.120}). Continue with "
            "--init_from=resume, or give torchrun --max-restarts=3 to have it done for you."
        ) from None


def mean(value: Tensor) -> Tensor:
    """The mean of `value` over the processes."""
    if active():
        value = value / size()
        dist.all_reduce(value)
    return value


def most(number: int) -> int:
    """The largest of the processes' numbers, so that they all take one decision."""
    if active():
        dist.all_reduce(numbers := torch.tensor(int(number)), dist.ReduceOp.MAX, _hosts)
        return int(numbers)
    return number


def least(number: int) -> int:
    return -most(-number)


def wrap(model: nn.Module, shard: bool, device: torch.device) -> nn.Module:
    """DDP keeps a whole model in each process; FSDP2 a slice, gathering a block when it runs."""
    if shard:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (size(),))
        for module in [*blocks_of(model), model]:  # the tied head stays whole, in the root
            fully_shard(module, mesh=mesh)
        return model
    return nn.parallel.DistributedDataParallel(model) if active() else model


def whole(tensor: Any) -> Any:
    """All of a tensor that may be sharded. Every process must call this together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def like(tensor: Tensor, other: Any) -> Tensor:
    """A whole `tensor`, on the device of `other` and sharded as that is."""
    if hasattr(other, "full_tensor") and tensor.dim():
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
    return tensor.to(other.device)
