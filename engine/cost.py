"""What a run costs in arithmetic, memory, time and disk, worked out without running it."""

from engine.device import Plan
from engine.settings import Settings
from model.build import Model, arch_of, blocks_of

GIB = 2**30
WORKSPACE = 160 * 2**20  # what cuBLAS and cuDNN keep for themselves
MOST_TOKENS = 65536  # in a micro-batch: a GPU is full long before this


def padded(V: int) -> int:
    return V + -V % 128


def logit_rows(N: int, V: int, cuda: bool) -> int:
    """How many of N positions' logits the fast engine holds at once."""
    if not cuda:
        return min(N, max(1024, 2**22 // V))
    slices = 1 if N * V <= 2**28 else max(2, -(-N * V // 600_000_000))
    return min(N, -(-N // (slices * 128)) * 128)


def count_weights(model: Model) -> tuple[int, int]:
    """All of them, and the trained ones."""
    sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
    return sum(n for n, _ in sizes), sum(n for n, trained in sizes if trained)


def flops_per_token(model: Model, T: int) -> float:
    """The usual count: 2 for each weight forward and 4 backward, plus attention's matmuls."""
    used = [model.lm_head.weight, *blocks_of(model).parameters()]
    matmuls = sum(p.numel() * (6 if p.requires_grad else 4) for p in used)
    return matmuls + 12 * model.config.n_layer * model.config.n_embd * T


def step_seconds(model: Model, s: Settings, plan: Plan, peak: float, ranks: int) -> float:
    """A rough figure, from the share of its peak that each kind of device usually reaches."""
    share = 0.7 if not plan.cuda else 0.45 if plan.fast else 0.3
    flops = flops_per_token(model, s.block_size) * s.block_size * s.rows / ranks
    return flops * (1.3 if s.recompute else 1) / (peak * share) + 0.002


def memory(model: Model, s: Settings, plan: Plan, rows: int, ranks: int = 1) -> dict[str, int]:
    """Bytes that one process holds at the peak of a step, with `rows` in a micro-batch."""
    config, llama = model.config, arch_of(model) == "llama"
    P, trained = count_weights(model)
    N, L, C, V = rows * s.block_size, config.n_layer, config.n_embd, config.vocab_size
    width, half = config.n_inner or 4 * C, plan.dtype != "float32"
    size = 2 if half else 4  # of an activation
    stream = size if plan.fast else 4  # autocast keeps the residual stream in fp32

    # For backward a block keeps: each norm's input and output, q, k, v, attention's output,
    # and the MLP's middle before and after its bend (two more for a gated one).
    middles = 2 + llama * (1 if plan.compile else 2)
    unfused = llama or s.lora_rank or s.recompute or s.deterministic or s.fp8
    if plan.cuda and plan.fast and plan.compile and not unfused:
        middles = 1  # kernels/gelu.py works the second out again
    block = 2 * C * stream + 6 * C * size + middles * width * size + 2 * C * (s.dropout > 0)
    if llama and half and not (plan.fast or plan.compile):
        block += 3 * C * size  # autocast rounds a norm's output anew for each reader
    if s.attention == "math" or (s.dropout and not plan.cuda):
        block += 4 * config.n_head * s.block_size * (3 if s.dropout else 1)
    activations = N * (L * (C * stream if s.recompute else block) + C * (stream + size))

    if plan.fast:
        weights = 4 * trained + (2 * (P + padded(V) * C) if half else 4 * (P - trained))
        head = (
            logit_rows(N, V, plan.cuda) * V * size + 2 * N * C * size + 4 * V * C * (trained == P)
        )
    else:
        weights = 4 * P
        head = 12 * N * V  # the log-probabilities, their gradient and the logits', in fp32
        head += 2 * (V * C if s.recompute and trained < P else P) * half  # autocast's copies
    gradients, optimizer = 4 * trained, 8 * trained
    if s.optimizer == "muon":  # one number for each weight of a block, not two
        optimizer -= 4 * sum(p.numel() for p in blocks_of(model).parameters() if p.requires_grad)
    # Backward, one block's gradients (and with recompute, its activations) take the head's place.
    scratch = max(head, N * (block * s.recompute + 2 * width * size)) + WORKSPACE * plan.cuda
    if s.shard:  # a process gathers the embeddings and two blocks at a time, and their gradients
        weights, gradients, optimizer = (n // ranks for n in (weights, gradients, optimizer))
        scratch += 4 * V * C + 8 * (P - V * C) // L
    elif ranks > 1 and not plan.fast:
        gradients *= 2  # DDP's buckets
    return {
        "weights": weights,
        "gradients": gradients,
        "optimizer": optimizer,
        "activations": activations,
        "scratch": scratch,
    }


def even_split(rows: int, most: int) -> int:
    """The largest micro-batch up to `most`; if one nearly as large divides `rows`, that one."""
    most = min(rows, most)
    return next(
        (n for n in range(most, most // 2, -1) if rows % n == 0), -(-rows // -(-rows // most))
    )


def largest_micro_batch(model: Model, s: Settings, plan: Plan, room: int, ranks: int) -> int:
    """The rows to take at once, given `room` bytes (0 if unknown). 0 if not even one fits."""
    rows = s.rows_each(ranks)

    def fits(n: int) -> bool:
        parts = memory(model, s, plan, n, ranks)
        if not room:  # a CPU gains nothing from large passes, and has other uses for its memory
            return n == 1 or parts["activations"] + parts["scratch"] < GIB
        return sum(parts.values()) <= room * (1 if n == 1 else 0.85)  # allocators waste a little

    limit = min(rows, max(1, MOST_TOKENS // s.block_size))
    most = next((n for n in range(limit, 0, -1) if fits(n)), 0)
    return most and even_split(rows, most)


def disk_bytes(model: Model) -> int:
    """ckpt.pt (weights and two moments) and best/, plus a new ckpt.pt while it is written."""
    return count_weights(model)[1] * (12 + 4 + 12)


def clock(seconds: float) -> str:
    for unit, size in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
