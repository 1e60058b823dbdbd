"""8-bit matmuls (--fp8=True): twice the arithmetic rate, for a pass to convert each operand.

Each tensor has one scale. Values use e4m3 (more precision), gradients e5m2 (more range). This
changes the mathematics, so it is opt-in; evaluation stays in bf16. So does the forward pass of
`pretrained` weights, whose outliers FP8 rounds too coarsely. Reference: linear.py and fused.py.
"""

from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from briskgpt.engine.fast.fused import MLP, GatedMLP
from briskgpt.engine.fast.linear import Linear, first_order_only, join, like
from briskgpt.engine.fast.streams import together
from briskgpt.engine.kernels import swiglu
from briskgpt.engine.kernels.gelu import TILES, Config, Tile, gelu_matmul
from briskgpt.engine.kernels.quantise import E4M3, E5M2, Operand, matmul, quantise
from briskgpt.engine.kernels.tune import fastest

HEADROOM = 16.0


def _operands(pretrained: bool, *matrices: Tensor) -> Any:
    """The matrices in FP8 for forward, and transposed for backward."""
    works = (partial(quantise, each, E4M3, plain=not pretrained) for each in matrices)
    return zip(*together(*works), strict=True)


def _keep(ctx: Any, *operands: Any) -> None:
    ctx.save_for_backward(*(tensor for operand in operands for tensor in operand))


def _kept(ctx: Any) -> list[Operand]:
    first_order_only()
    tensors = ctx.saved_tensors
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def _incoming(grads: Any, with_bias: bool) -> tuple[Operand, Operand, Tensor | None]:
    """The gradient of a layer's output in both layouts, and of its bias."""
    grad = join(grads)
    d_bias = grad.new_zeros(grad.shape[1], dtype=torch.float32) if with_bias else None
    return *quantise(grad, E5M2, sums=d_bias), d_bias


def _outgoing(dy: Operand, dy_t: Operand, x_t: Operand, w_t: Operand) -> list[Tensor]:
    """The gradients of a layer's input and of its weight."""
    return together(partial(matmul, dy, w_t), partial(matmul, dy_t, x_t, precise=True))


class Linear8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, sizes: Any, pretrained: bool
    ) -> Any:
        weight, bias = like(weight, x), like(bias, x)
        (x8, w8), transposed = _operands(pretrained, x, weight)
        _keep(ctx, *transposed)
        y = F.linear(x, weight, bias) if pretrained else matmul(x8, w8, bias)
        return y.split(sizes, -1) if sizes else y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        x_t, w_t = _kept(ctx)
        dy, dy_t, d_bias = _incoming(grads, ctx.needs_input_grad[2])
        return *_outgoing(dy, dy_t, x_t, w_t), d_bias, None, None


class MLP8(torch.autograd.Function):
    """fused.py's MLP. Its kernel writes the wide tensors in 8 bits."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        curve: str,
        configs: tuple[Config, Tile],
        pretrained: bool,
    ) -> Tensor:
        up, down, down_bias = like(up, x).contiguous(), like(down, x), like(down_bias, x)
        (x8, up8, down8), transposed = _operands(pretrained, x, up, down)
        saved = x.new_empty(len(x), len(up))
        one = x.new_ones((), dtype=torch.float32)  # GELU's outputs suit e4m3 as they are
        _keep(ctx, *transposed, (saved, one))
        ctx.curve, ctx.tile = curve, configs[1]
        how = saved, up_bias, curve, False, configs[0]
        if pretrained:
            return F.linear(gelu_matmul(x, up.T, *how), down, down_bias)
        hidden = gelu_matmul(x8[0], up8[0].T, *how, x8[1] * up8[1])
        return matmul((hidden, one), down8, down_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x_t, up_t, (down_t, down_scale), (saved, one) = _kept(ctx)
        (dy, dy_scale), dy_t, d_down_bias = _incoming([grad], ctx.needs_input_grad[4])
        hidden_t, d_hidden_t = (saved.new_empty(saved.T.shape, dtype=t) for t in (E4M3, E5M2))
        sums = one.new_zeros(len(down_t)) if ctx.needs_input_grad[2] else None
        how = saved, sums, ctx.curve, True, ctx.tile
        # The hidden layer's gradient is of dy's order: it takes that scale, with room to spare.
        scale = dy_scale * HEADROOM
        d_hidden = gelu_matmul(dy, down_t.T, *how, down_scale / HEADROOM, (d_hidden_t, hidden_t))
        dx, d_up, d_down = together(
            partial(matmul, (d_hidden, scale), up_t),
            partial(matmul, (d_hidden_t, scale), x_t, precise=True),
            partial(matmul, dy_t, (hidden_t, one), precise=True),
        )
        d_up_bias = None if sums is None else sums * scale
        return dx, d_up, d_up_bias, d_down, d_down_bias, None, None, None


class GatedMLP8(torch.autograd.Function):
    """fused.py's GatedMLP, with no biases. SwiGLU's gradient exists in 8 bits only."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: None,
        down: Tensor,
        down_bias: None,
        fused: tuple[bool, bool],
        pretrained: bool,
    ) -> Tensor:
        up, down = like(up, x), like(down, x)
        (x8, up8, down8), transposed = _operands(pretrained, x, up, down)
        if pretrained:
            gate_up, hidden = swiglu.matmul_forward(x, up, fused[0], None)
            hidden_t, y = quantise(hidden, E4M3, plain=False)[1], F.linear(hidden, down)
        else:
            gate_up = matmul(x8, up8)
            hidden8, hidden_t = quantise(gate_up, E4M3, gated=True)
            y = matmul(hidden8, down8)
        _keep(ctx, *transposed, hidden_t, (gate_up, None))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x_t, up_t, down_t, hidden_t, (gate_up, _) = _kept(ctx)
        d_hidden, d_down = _outgoing(*quantise(grad, E5M2), hidden_t, down_t)
        d_gate_up = quantise(gate_up, E5M2, gated=True, d_hidden=d_hidden)
        dx, d_up = _outgoing(*d_gate_up, x_t, up_t)
        return dx, d_up, None, d_down, None, None, None


def _quickest(ways: list[tuple[Any, ...]], tokens: int, *shapes: tuple[int, int]) -> Any:
    """Of these layers or MLPs, each with its options, the best with weights of these shapes."""

    def trial(function: Any, *options: Any) -> Any:
        new = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        x, dy = new(tokens, shapes[0][1], requires_grad=True), new(tokens, shapes[-1][0])
        weights = [(new(shape).float() / 32).requires_grad_() for shape in shapes]
        inputs = [x, *(each for weight in weights for each in (weight, None)), *options]
        return lambda: torch.autograd.grad(function.apply(*inputs), [x, *weights], dy)

    if any(size % 16 for size in (tokens, *sum(shapes, ()))):
        return ways[0]
    return fastest(f"fp8 {tokens} {shapes}", {way: partial(trial, *way) for way in ways})


@cache
def best_linear(tokens: int, outputs: int, inputs: int, pretrained: bool) -> tuple[Any, ...]:
    """Linear8, if a layer of this shape gains more from FP8 than the conversions cost."""
    ways = [(Linear, ()), (Linear8, (), pretrained)]
    function, _, *options = _quickest(ways, tokens, (outputs, inputs))
    return function, *options


@cache
def best_mlp(tokens: int, width: int, C: int, configs: Any, pretrained: bool) -> tuple[Any, ...]:
    """MLP8 and its best tiles, or if that is no faster, the bf16 MLP and its `configs`."""
    tiles = product(configs[:1] if pretrained else TILES, TILES)
    ways = [(MLP, "none", configs), *((MLP8, "none", pair, pretrained) for pair in tiles)]
    function, _, *options = _quickest(ways, tokens, (width, C), (C, width))
    return function, *options


@cache
def best_gated_mlp(
    tokens: int, C: int, width: int, fused: Any, pretrained: bool
) -> tuple[Any, ...]:
    ways = [(GatedMLP, fused), (GatedMLP8, fused, pretrained)]
    return _quickest(ways, tokens, (2 * width, C), (C, width))
