"""Our kernels as layers for autograd: the two MLPs, and a residual add with the norm after it.

Each MLP keeps only its activation's input, and makes the output again in backward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from briskgpt.engine.fast.linear import (
    bias_gradient,
    first_order_only,
    join,
    like,
    weight_gradient,
    worth_keeping,
)
from briskgpt.engine.fast.streams import together
from briskgpt.engine.kernels import norm, swiglu
from briskgpt.engine.kernels.gelu import Config, gelu_matmul
from briskgpt.engine.swap import autocast_dtype


class MLP(torch.autograd.Function):
    """GPT-2's, with GELU inside its matmuls. Reference: down(gelu(up(x)))."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        curve: str,
        configs: tuple[Config, Config],
    ) -> Tensor:
        """x is (N, C). `curve` is F.gelu's `approximate`; `configs` has one for each pass."""
        rounded_up, rounded_down = like(up, x).contiguous(), like(down, x).contiguous()
        saved = x.new_empty(len(x), len(up))  # GELU's input
        hidden = gelu_matmul(x, rounded_up.T, saved, up_bias, curve, False, configs[0])
        ctx.save_for_backward(x, saved, rounded_up, up_bias, rounded_down)
        ctx.up, ctx.down, ctx.curve, ctx.configs = up, down, curve, configs
        ctx.overwritten = False
        return F.linear(hidden, rounded_down, like(down_bias, x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        first_order_only()
        x, saved, up, up_bias, down = ctx.saved_tensors
        saved = saved.data  # the kernel turns it from GELU's input into GELU's output
        if ctx.overwritten:  # a second pass, after retain_graph
            gelu_matmul(x, up.T, saved, up_bias, ctx.curve, False, ctx.configs[0])
        ctx.overwritten = True
        _, up_trains, up_bias_trains, down_trains, down_bias_trains = ctx.needs_input_grad[:5]

        dy = join([grad])
        d_up_bias = x.new_zeros(len(up), dtype=torch.float32) if up_bias_trains else None
        d_hidden = gelu_matmul(dy, down, saved, d_up_bias, ctx.curve, True, ctx.configs[1])
        dx, d_up, d_down, d_down_bias = together(
            lambda: d_hidden @ up,
            lambda: weight_gradient(ctx.up, d_hidden, x if up_trains else None),
            lambda: weight_gradient(ctx.down, dy, saved if down_trains else None),
            lambda: bias_gradient(dy, down_bias_trains),
        )
        return dx, d_up, d_up_bias, d_down, d_down_bias, None, None


class GatedMLP(torch.autograd.Function):
    """Llama's, with gate and up in one matrix. Reference: down(silu(gate(x)) * up(x))."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        fused: tuple[bool, bool],
    ) -> Tensor:
        """x is (N, C). `fused` says for each pass whether SwiGLU is its matmul's epilogue."""
        rounded_up, rounded_down = like(up, x), like(down, x).contiguous()
        gate_up, hidden = swiglu.matmul_forward(x, rounded_up, fused[0], like(up_bias, x))
        kept = worth_keeping(up, rounded_up), worth_keeping(down, rounded_down)
        ctx.save_for_backward(x if up.requires_grad else None, gate_up, *kept)
        ctx.up, ctx.down, ctx.fused = up, down, fused[1]
        return F.linear(hidden, rounded_down, like(down_bias, x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        first_order_only()
        x, gate_up, up, down = ctx.saved_tensors
        _, _, up_bias_trains, down_trains, down_bias_trains = ctx.needs_input_grad[:5]
        dy = join([grad])
        d_down_bias = bias_gradient(dy, down_bias_trains)
        down = like(ctx.down, dy) if down is None else down
        d_gate_up, hidden = swiglu.matmul_backward(dy, down, gate_up, ctx.fused)
        d_down = weight_gradient(ctx.down, dy, hidden if down_trains else None)
        del hidden
        d_up = weight_gradient(ctx.up, d_gate_up, x)
        d_up_bias = bias_gradient(d_gate_up, up_bias_trains)
        dx = d_gate_up @ (like(ctx.up, dy) if up is None else up)
        return dx, d_up, d_up_bias, d_down, d_down_bias, None


def add_norm(
    x: Tensor,
    branch: Tensor | None,
    bias: Tensor | None,
    gain: Tensor,
    shift: Tensor | None,
    eps: float,
    centre: bool = True,
    for_matmul: bool = False,
) -> tuple[Tensor, Tensor]:
    """x + (branch + bias), and its F.layer_norm or, without `centre`, its F.rms_norm.

    With no branch the sum is x, and its gradient joins in the kernel.
    """
    tensors = (t if t is None else t.contiguous() for t in (x, branch, gain, shift, bias))
    dtype = autocast_dtype(x) if for_matmul else x.dtype
    return _AddNorm.apply(*tensors, eps, centre, dtype)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Any,
        gain: Tensor,
        shift: Any,
        bias: Any,
        eps: float,
        centre: bool,
        dtype: torch.dtype,
    ) -> Any:
        total, y, stats = norm.forward(x, branch, bias, gain, shift, eps, centre, dtype)
        ctx.centre, ctx.branch_dtype = centre, x.dtype if branch is None else branch.dtype
        ctx.save_for_backward(total, stats, gain)
        ctx.set_materialize_grads(False)
        return total, y

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, dy: Tensor | None) -> Any:
        first_order_only()
        total, stats, gain = ctx.saved_tensors
        d_total = None if d_total is None else d_total.contiguous()
        dy = torch.zeros_like(total) if dy is None else dy.contiguous()
        wanted = ctx.needs_input_grad[2:5]
        zeros = iter(stats.new_zeros(sum(wanted), len(gain)))
        sums = [next(zeros) if needed else None for needed in wanted]
        how = ctx.centre, ctx.branch_dtype
        dx, d_branch = norm.backward(total, stats, gain, d_total, dy, sums, *how)
        return dx, d_branch if ctx.needs_input_grad[1] else None, *sums, None, None, None
