"""What a run costs in arithmetic, memory, time and disk, worked out without running it."""

import math
import re
import time
from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from briskgpt.engine.device import Hardware, Plan
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError
from briskgpt.model.gpt import GPT
from briskgpt.model.llama import Llama
from briskgpt.model.parts import blocks_of, head_of, offers_head

GIB = 2**30
WORKSPACE = 160 * 2**20  # what cuBLAS and cuDNN keep for themselves
MAX_TOKENS = 65536  # in a micro-batch: a GPU is full long before this

# Name: compute capability, GiB, and dense TFLOP/s with fp32 sums in half precision and in
# fp32 (TF32 where the card has it). The first entry whose words are all in a card's name wins.
CARDS = {
    "H100 PCIe": ((9, 0), 80, 756, 378),
    "H100 NVL": ((9, 0), 94, 835, 418),
    "H200 NVL": ((9, 0), 140, 835, 418),
    "H100": ((9, 0), 79, 989, 495),
    "H200": ((9, 0), 140, 989, 495),
    "B200": ((10, 0), 179, 2250, 1125),
    "A100 40GB": ((8, 0), 40, 312, 156),
    "A100": ((8, 0), 80, 312, 156),
    "A10": ((8, 6), 22, 125, 62.5),
    "A10G": ((8, 6), 22, 70, 35),
    "L4": ((8, 9), 22, 121, 60),
    "L40S": ((8, 9), 45, 362, 183),
    "T4": ((7, 5), 15, 65, 8.1),
    "V100 PCIe": ((7, 0), 16, 112, 14),
    "V100": ((7, 0), 16, 125, 15.7),
    "P100": ((6, 0), 16, 18.7, 9.3),
    "M60": ((5, 2), 8, 4.8, 4.8),
    "3090": ((8, 6), 24, 71, 35.6),
    "4090": ((8, 9), 24, 165, 82.6),
    "5090": ((12, 0), 32, 209.5, 104.8),
    "MI300X": ((0, 0), 192, 1307, 654),
}


def _entry(name: str) -> str | None:
    words = set(re.findall(r"[a-z0-9]+", name.lower()))  # whole words: an A10 is not an A100
    if words & {"laptop", "ti", "d", "mig"}:  # other chips, or slices, under the same number
        return None
    return next((card for card in CARDS if set(card.lower().split()) <= words), None)


def named_card(name: str) -> Hardware:
    """A card that need not be here. Its memory may be given in the name, as in V100-32GB."""
    card = _entry(name)
    if card is None:
        raise UserError(f"card={name} is not known. Use one of {', '.join(CARDS)}.")
    size = re.search(r"(\d+) ?GB", name, re.IGNORECASE)
    gib = int(size[1]) if size else CARDS[card][1]
    amd = "gfx942" if card == "MI300X" else ""
    return Hardware("cuda:0", card, CARDS[card][0], gib * 2**30, amd)


def peak_flops(hw: Hardware, dtype: str) -> tuple[float, str]:
    """FLOP/s, and where the figure comes from."""
    if hw.cuda and (card := _entry(hw.name)):
        _, _, half, full = CARDS[card]
        return (full if dtype == "float32" else half) * 1e12, "the data sheet"
    return measure_flops(hw.device, dtype), "a measured matmul rate"


@cache
def measure_flops(device: str, dtype: str) -> float:
    n = {"cpu": 512, "mps": 2048}.get(device, 4096)
    a = torch.linspace(-1, 1, n * n, device=device).mul(1e4).sin().view(n, n)
    a = a.to(getattr(torch, dtype))
    times = []
    for _ in range(6):
        start = time.perf_counter()
        (a @ a)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return 2 * n**3 / min(times)


class Sizes(NamedTuple):
    """A model's sizes, as far as they can be told from any module."""

    L: int
    C: int
    V: int
    heads: int
    kv_heads: int
    width: int  # of the MLP
    gated: bool
    known: bool  # GPT-2 or Llama. Any other model is given more room


def sizes_of(model: nn.Module) -> Sizes:
    blocks, head = blocks_of(model), head_of(model)
    V, C = head.weight.shape if head else max(p.shape for p in model.parameters() if p.dim() == 2)
    config = getattr(model, "config", None)
    width = getattr(config, "n_inner", 0) or 4 * C
    gated = any(name.endswith("gate_proj") for name, _ in blocks.named_modules())
    heads = getattr(config, "n_head", 1)
    kv_heads = getattr(config, "n_kv_head", 0) or heads
    known = isinstance(model, GPT | Llama)
    return Sizes(len(blocks) or 1, C, V, heads, kv_heads, width, gated, known)


def padded(V: int) -> int:
    return math.ceil(V / 128) * 128


def chunk_size(N: int, V: int, cuda: bool) -> int:
    """How many of N tokens' logits the fast engine holds at once."""
    if not cuda:
        return min(N, max(1024, 2**22 // V))
    chunks = 1 if N * V <= 2**28 else max(2, math.ceil(N * V / 600e6))
    return min(N, padded(math.ceil(N / chunks)))


def count_weights(model: nn.Module) -> tuple[int, int]:
    """The number of parameters, and of trained ones."""
    sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
    return sum(n for n, _ in sizes), sum(n for n, trained in sizes if trained)


def copies_of(s: Settings) -> int:
    """Of the trained parameters: their running mean, and their loaded values."""
    return s.average + bool(s.decay_to_start)


def flops_per_token(model: nn.Module, T: int, targets: float = 1.0) -> float:
    """The usual count: 2 for each parameter forward and 4 backward, plus attention's matmuls.

    `targets` is the share of the tokens that are targets. The others need not pass the head.
    """
    head, sizes = head_of(model), sizes_of(model)
    shares: dict[torch.Tensor, float] = dict.fromkeys(model.parameters(), 1.0)
    shares |= {m.weight: 0.0 for m in model.modules() if isinstance(m, nn.Embedding)}  # a lookup
    shares |= {head.weight: targets} if head else {}
    matmuls = sum(n * p.numel() * (6 if p.requires_grad else 4) for p, n in shares.items())
    return matmuls + 12 * sizes.L * sizes.C * T


def row_length(s: Settings) -> int:
    """The tokens in a row of a batch. For DPO, a row is a pair of sequences."""
    return s.block_size * (2 if s.objective == "dpo" else 1)


def step_seconds(model: nn.Module, s: Settings, plan: Plan, peak: float, ranks: int) -> float:
    """A rough figure, from the share of its peak that each kind of device usually reaches."""
    share = 0.7 if not plan.cuda else 0.45 if plan.fast else 0.3
    flops = flops_per_token(model, s.block_size) * row_length(s) * s.global_batch_size / ranks
    return flops * (1.3 if s.recompute and plan.fast else 1) / (peak * share) + 0.002


def _block_bytes(sizes: Sizes, s: Settings, plan: Plan, size: int, stream: int) -> int:
    """What a block keeps of a token for backward, with activations of `size` bytes."""
    C = sizes.C
    kernels = plan.compile and plan.cuda and not s.deterministic
    hidden = 2.0  # the MLP's hidden layer, before and after its activation
    if s.fp8_blocks and sizes.gated:  # the second in 8 bits
        hidden = 2.5
    elif sizes.gated:
        hidden = 2 if kernels else 3 if plan.compile else 4
    elif kernels and plan.triton and plan.dtype != "float16":
        hidden = 1  # kernels/gelu.py recomputes the second
    # Each norm's input; its output, q, k, v and attention's output; dropout's masks.
    total = 2 * C * stream + 6 * C * size + int(hidden * sizes.width * size)
    if s.fp8_blocks:  # the norms' outputs are kept in 8 bits
        total -= 2 * C
    if plan.compile and plan.cuda:  # shared keys and values are not repeated
        total -= 2 * (C - C * sizes.kv_heads // sizes.heads) * size
    if not sizes.known:  # q, k and v, before any norm or mixing of its own
        total += 3 * C * size
    if s.dropout:
        total += 2 * C
    if sizes.gated and stream > size and not plan.compile:
        total += 3 * C * size  # autocast rounds a norm's output anew for each reader
    # The T x T scores. No fused kernel trains on mps, and a CPU's has no dropout.
    if s.attention == "math" or plan.device == "mps" or (s.dropout and not plan.cuda):
        total += 4 * sizes.heads * s.block_size * (3 if s.dropout else 1)
    return total


def memory(model: nn.Module, s: Settings, plan: Plan, rows: int, ranks: int = 1) -> dict[str, int]:
    """Bytes that one process holds at the peak of a step, with `rows` sequences a micro-batch."""
    s = s if plan.fast else replace(s, recompute=False, attention="auto")
    sizes = sizes_of(model)
    L, C, V = sizes.L, sizes.C, sizes.V
    P, trained = count_weights(model)
    in_blocks = sum(p.numel() for p in blocks_of(model).parameters())
    N = rows * row_length(s)
    half = plan.dtype != "float32"
    size = 2 if half else 4
    stream = 2 if plan.fast and plan.dtype == "bfloat16" else 4  # the residual stream
    block = _block_bytes(sizes, s, plan, size, stream)
    activations = N * (L * (C * stream if s.recompute else block) + C * (stream + size))

    weights, rounded = 4 * P, 0
    if half and plan.fast and plan.cuda and s.lora_rank and not s.shard:
        weights -= 2 * (in_blocks - trained)  # frozen, and kept in half precision only
    elif half and not s.recompute:
        rounded = 2 * in_blocks  # copies for backward, which sharding does not divide
    gradients, optimizer = 4 * trained, (8 + 4 * copies_of(s)) * trained
    if s.optimizer == "muon":  # one number for each parameter of a block, not two
        optimizer -= 4 * min(trained, in_blocks)

    head = 2 * V * C if half else 0
    if plan.fast and offers_head(model) and s.objective == "sft":
        wide = V if sizes.known else 2 * V  # transformed logits are held beside their gradient
        head += chunk_size(N, wide, plan.cuda) * wide * size + N * C * size
        head += 4 * V * C if trained == P else 0
    else:  # whole logits. In fp32: the log-probabilities, their gradient and the logits'
        head += (4 if plan.compile else 12) * N * V  # compiled: the logits and their gradient
    # Backward, one block's gradients (and with recompute, its activations) take the head's place.
    backward = N * ((block if s.recompute else 0) + 2 * sizes.width * size)
    scratch = max(head, backward) + (WORKSPACE if plan.cuda else 0)
    if s.shard:  # a process gathers the embeddings and two blocks at a time, and their gradients
        weights, gradients, optimizer = (n // ranks for n in (weights, gradients, optimizer))
        scratch += 4 * V * C + 8 * in_blocks // L
    elif rows >= s.local_batch_size(ranks):  # one micro-batch: gradients come as the activations go
        freed = activations + weights + rounded - 4 * P + head - 4 * V * C
        gradients = max(0, gradients - max(0, freed))
    buckets = 4 * trained if ranks > 1 and not s.shard else 0  # in which DDP averages gradients
    return {
        "weights": weights + rounded,
        "gradients": gradients + buckets,
        "optimizer": optimizer,
        "activations": activations,
        "scratch": scratch,
    }


def even_split(sequences: int, limit: int) -> int:
    """The largest micro-batch up to `limit`; if one nearly as large divides the batch, that one."""
    limit = min(sequences, limit)
    micro_batches = math.ceil(sequences / limit)
    divisors = (n for n in range(limit, limit // 2, -1) if sequences % n == 0)
    return next(divisors, math.ceil(sequences / micro_batches))


def largest_micro_batch(model: nn.Module, s: Settings, plan: Plan, room: int, ranks: int) -> int:
    """The sequences to take at once, given `room` bytes (0 if unknown). 0 if not even one fits."""
    sequences = s.local_batch_size(ranks)

    def too_large(n: int) -> bool:
        parts = memory(model, s, plan, n, ranks)
        if not room:  # a CPU gains nothing from large ones, and has other uses for its memory
            return n > 1 and parts["activations"] + parts["scratch"] >= GIB
        return sum(parts.values()) > room * (1 if n == 1 else 0.85)  # allocators waste a little

    limit = min(sequences, max(1, MAX_TOKENS // s.block_size))
    if too_large(limit):
        limit = bisect_left(range(1, limit), True, key=too_large)
    return limit and even_split(sequences, limit)


def disk_bytes(model: nn.Module, s: Settings) -> int:
    """ckpt.pt (parameters and two moments) and best/, plus a new ckpt.pt while it is written."""
    checkpoint = 12 + 4 * copies_of(s)
    return count_weights(model)[1] * (2 * checkpoint + 4 + 4 * s.keep_checkpoints)


def clock(seconds: float) -> str:
    for unit, size in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
