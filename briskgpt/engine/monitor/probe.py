"""The first use of a device that we have never run: is one small step's gradient the CPU's?

A wrong kernel in torch or a driver raises nothing. The loss just falls more slowly, or not at all.
"""

import platform
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from briskgpt.cache import cache_folder
from briskgpt.engine import parallel
from briskgpt.engine.device import Hardware, choose_dtype, detect
from briskgpt.engine.fast.linear_cross_entropy import LinearCrossEntropy, through_logits
from briskgpt.errors import UserError, notice
from briskgpt.stored import checksum

B, T, H, C, V = 9, 128, 2, 64, 33_001  # mps takes two chunks of the head, each over 32,768 wide
ALLOWED = 0.05  # rounding to bf16 moves these gradients by under 1%


@torch.enable_grad()
def gradients(device: str, dtype: str) -> list[Tensor]:
    """Of one block and the chunked head. It is not the run's model, which may draw at random."""
    draw = torch.Generator().manual_seed(0)
    shapes = (V, C), (3 * C, C), (V, C)
    weights = [(0.1 * torch.randn(s, generator=draw)).to(device).requires_grad_() for s in shapes]
    (embedding, qkv, head), tokens = weights, torch.randint(V, (2, B, T), generator=draw).to(device)
    with torch.autocast(tokens.device.type, getattr(torch, dtype), enabled=dtype != "float32"):
        x = F.layer_norm(F.embedding(tokens[0], embedding), [C])
        q, k, v = F.linear(x, qkv).view(B, T, 3, H, C // H).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # (B, H, T, D)
        hidden = F.gelu(y.transpose(1, 2).reshape(B * T, C))
    method = partial(through_logits, False)
    loss = LinearCrossEntropy.apply(hidden, head, tokens[1].flatten(), method, True)
    return [gradient.cpu() for gradient in torch.autograd.grad(loss, weights)]


def is_right(hw: Hardware, dtype: str) -> bool:
    """The answer is kept until the device, torch or the operating system changes."""
    setup = f"{hw.name} {hw.amd} {dtype} {torch.__version__} {platform.release()}"
    path = cache_folder("devices") / checksum(setup.encode())
    for answer in True, False:
        if path.with_suffix(f".{answer}").exists():
            return answer
    pairs = zip(gradients(hw.device, dtype), gradients("cpu", "float32"), strict=True)
    answer = all((found - wanted).norm() < ALLOWED * wanted.norm() for found, wanted in pairs)
    with suppress(OSError):  # with a read-only cache, every run asks
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(f".{answer}").touch()
    return answer


def open_device(name: str = "auto", dtype: str = "auto") -> Hardware:
    """`detect`, which falls back to the CPU if the device computes wrongly."""
    hw = detect(name)
    dtype = choose_dtype(hw, dtype, C)[0]
    if hw.device == "cpu" or hw.capability == (9, 0) or is_right(hw, dtype):  # we run on Hopper
        return hw
    fault = (
        f"A test step in {dtype} gives other gradients on the {hw.name} than on the CPU. Try "
        f"another --dtype, or upgrade torch and the driver and delete {cache_folder('devices')}."
    )
    if parallel.launched():  # one process cannot fall back alone
        raise UserError(fault)
    notice(f"warning: this runs on the CPU. {fault}")
    return detect("cpu")
