"""What replaces each torch function in the fast engine's forward pass (engine/swap.py)."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from briskgpt.engine.attention import attend
from briskgpt.engine.fast.head import ChunkLogits, Head, centred_logits
from briskgpt.engine.fast.linear import Embedding, Linear, join, like
from briskgpt.engine.fast.stacked import stacked
from briskgpt.engine.kernels.tune import fastest
from briskgpt.engine.swap import HALF, autocast
from briskgpt.model.parts import head_of


class Layers:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.head_weight: Any = None  # of the model that is running
        self.shared_head: Head | None = None

    @property
    def kernels(self) -> tuple[str, ...]:
        """The Triton kernels that this run may use."""
        plan, interpreted = self.engine.plan, os.environ.get("TRITON_INTERPRET") == "1"
        if not plan.compile or torch.version.hip or not (plan.cuda or interpreted):
            return ()
        allowed = set(plan.kernels)
        if self.engine.dtype == torch.float16 or not (plan.triton or interpreted):
            # Triton does not use an older GPU's tensor cores: leave matmuls to cuBLAS.
            allowed -= {"attention", "lora", "gelu", "overlap"}
        if self.engine.s.deterministic:
            allowed &= {"loss", "attention"}  # the others' sums come in no fixed order
        return tuple(kernel for kernel in plan.kernels if kernel in allowed)

    def replacements(
        self, model: nn.Module, bounds: tuple[Tensor, ...] = (), embeddings: bool = True
    ) -> dict[Any, Callable[..., Any]]:
        """For a call of `model`. `bounds` are those of its packed examples."""
        head = head_of(model)
        self.head_weight = head._parameters.get("weight") if head else None
        found: dict[Any, Callable[..., Any]] = {
            F.linear: self.linear,
            F.layer_norm: self.layer_norm,
            F.rms_norm: self.rms_norm,
            F.scaled_dot_product_attention: partial(self.attention, bounds),
        }
        return found | {F.embedding: self.embedding} if embeddings else found

    @contextmanager
    def sharing_head(self, model: nn.Module) -> Iterator[Head | None]:
        """Meanwhile the head's weight is rounded only once, and its gradient is the caller's."""
        layer = head_of(model)
        weight = layer._parameters.get("weight") if layer else None
        self.shared_head = None if weight is None else Head(weight, self.engine.dtype)
        try:
            yield self.shared_head
        finally:
            self.shared_head = None

    def head_for(self, weight: Tensor) -> tuple[Head, bool]:
        if self.shared_head and self.shared_head.weight is weight:
            return self.shared_head, True
        return Head(weight, self.engine.dtype), False

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The head's matmul runs in half precision, and its result is as good as fp32's."""
        x, head = x.to(self.engine.dtype), self.shared_head
        # With a gradient but none for x, autograd would never call ChunkLogits.backward.
        shared = head and (x.requires_grad or not torch.is_grad_enabled())
        logits = ChunkLogits.apply(x, head) if shared else centred_logits(x, weight)
        return logits if bias is None else logits + bias

    def embedding(self, ids: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
        """In bf16 so is the residual stream, which halves its traffic. fp16 could overflow."""
        dtype = torch.bfloat16 if self.engine.dtype == torch.bfloat16 else weight.dtype
        special = options.get("padding_idx") is not None or options.get("max_norm")
        if args or special or options.get("sparse") or options.get("scale_grad_by_freq"):
            return F.embedding(ids, weight, *args, **options).to(dtype)
        return Embedding.apply(ids, weight, dtype)

    def linear(self, input: Tensor, weight: Any, bias: Any = None, sizes: Any = ()) -> Any:
        """With `sizes` the output comes in pieces. Lists of weights and biases are fuse.py's."""
        if weight is self.head_weight and input.dim() > 1 and not sizes:
            return self.logits(input, weight, bias)
        x, rounds = autocast(input), torch.is_autocast_enabled(input.device.type)
        if not rounds and x.dtype != getattr(weight, "dtype", None):
            x = x.float()  # the model has turned autocast off here
        weight, bias = self.matrix(weight, x), torch.cat(bias) if isinstance(bias, list) else bias
        if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
            return F.linear(x, weight, bias)  # which may raise the model's error, in torch's words
        rows = x.reshape(-1, x.shape[-1])
        function: Any = Linear
        options: list[Any] = []
        if self.in_fp8(rows):
            from briskgpt.engine.fast.fp8 import best_linear

            function, *options = best_linear(len(rows), *weight.shape, self.engine.plan.pretrained)
        y = function.apply(rows, weight, bias, sizes, *options)
        if sizes:
            return tuple(part.view(*x.shape[:-1], part.shape[1]) for part in y)
        return y.view(*x.shape[:-1], len(weight))

    def matrix(self, weight: Any, x: Tensor) -> Tensor:
        is_list = isinstance(weight, list)
        return stacked(weight, x.dtype, "lora" in self.kernels) if is_list else weight

    def in_fp8(self, x: Tensor) -> bool:
        return self.engine.s.fp8_blocks and x.dtype in HALF and torch.is_grad_enabled()

    def layer_norm(
        self, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, **eps: Any
    ) -> Any:
        if "norm" in self.kernels and weight is not None and weight.shape == input.shape[-1:]:
            from briskgpt.engine.fast.fused import add_norm

            return add_norm(input, None, None, weight, bias, eps.get("eps", 1e-5))[1]
        with torch.autocast(input.device.type, enabled=False):  # it would make the output fp32
            return F.layer_norm(
                input, normalized_shape, like(weight, input), like(bias, input), **eps
            )

    def rms_norm(self, input: Tensor, normalized_shape: Any, weight: Any = None, **eps: Any) -> Any:
        if eps.get("eps") is None:  # torch's default follows the dtype, and eager's is fp32
            eps = {"eps": torch.finfo(torch.float32).eps}
        if "norm" in self.kernels and weight is not None and weight.shape == input.shape[-1:]:
            from briskgpt.engine.fast.fused import add_norm

            return add_norm(input, None, None, weight, None, eps["eps"], centre=False)[1]
        with torch.autocast(input.device.type, enabled=False):
            return F.rms_norm(input, normalized_shape, like(weight, input), **eps)

    def attention(self, bounds: tuple[Tensor, ...], *args: Any, **options: Any) -> Tensor:
        s, plan = self.engine.s, self.engine.plan
        kernel = s.attention
        if kernel == "auto" and plan.cuda and args:
            if bounds:  # only ours skips what lies outside an example; torch's need a full mask
                kernel = "triton"
            elif plan.brief and not self.engine.forward.compiles:
                kernel = "flash"  # cuDNN is the quicker, but only after a second of planning
            elif "attention" in self.kernels and args[0].dim() == 4 and not s.deterministic:
                key_heads = args[1].shape[1] if options.get("enable_gqa") else args[0].shape[1]
                kernel = fastest_attention(
                    autocast(args[0]), key_heads, options.get("dropout_p", 0)
                )
        if options.get("enable_gqa") and len(args) > 2 and _holds_its_neighbours(*args[1:3]):
            args = *args[:2], args[2].clone(), *args[3:]
        return attend(kernel, *args, bounds=bounds, **options)

    def mlp(
        self, x: Tensor, up: Any, up_bias: Any, down: Any, down_bias: Any, curve: str
    ) -> Tensor:
        from briskgpt.engine.fast.fused import MLP
        from briskgpt.engine.kernels.gelu import best_configs

        rows = autocast(x).reshape(-1, x.shape[-1]).contiguous()
        up, down = self.matrix(up, rows), self.matrix(down, rows)
        shape, function = (len(rows), up.shape[0], up.shape[1]), MLP
        options = [best_configs(*shape, rows.dtype, "overlap" in self.kernels)]
        if self.in_fp8(rows):
            from briskgpt.engine.fast.fp8 import best_mlp

            function, *options = best_mlp(*shape, options[0], self.engine.plan.pretrained)
        y = function.apply(rows, up, up_bias, down, down_bias, curve, *options)
        return y.view(*x.shape[:-1], -1)

    def gated_mlp(self, x: Tensor, gate_up: Any, biases: Any, down: Any, down_bias: Any) -> Tensor:
        from briskgpt.engine.fast.fused import GatedMLP
        from briskgpt.engine.kernels.swiglu import best_ways

        rows = autocast(x).reshape(-1, x.shape[-1]).contiguous()
        gate_up, down, function = self.matrix(gate_up, rows), self.matrix(down, rows), GatedMLP
        shape = len(rows), down.shape[0], down.shape[1]
        options = [best_ways(*shape, rows.dtype, "overlap" in self.kernels)]
        if self.in_fp8(rows) and biases is None and down_bias is None:
            from briskgpt.engine.fast.fp8 import best_gated_mlp

            function, *options = best_gated_mlp(*shape, options[0], self.engine.plan.pretrained)
        y = function.apply(rows, gate_up, biases and torch.cat(biases), down, down_bias, *options)
        return y.view(*x.shape[:-1], -1)

    def lower(self, graph: fx.Graph, inputs: list[Any]) -> None:
        """Place our kernels in a graph that Dynamo has traced with these inputs."""
        from briskgpt.engine.fast import fuse
        from briskgpt.engine.fast.fuse_head import fuse_head

        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            if value is self.head_weight:
                fuse_head(graph, node, self.head_for, self.engine.fall_back)
        fuse.drop_idle_dropout(graph)
        fuse.merge_adapters(graph)
        if "norm" in self.kernels:
            from briskgpt.engine.fast.fused import add_norm

            fuse.fuse_norms(graph, add_norm)
        if "gelu" in self.kernels:
            fuse.fuse_mlps(graph, self.mlp)
        if "swiglu" in self.kernels:
            fuse.fuse_gated_mlps(graph, self.gated_mlp)
        if "attention" in self.kernels:
            fuse.share_keys(graph)
        fuse.merge_siblings(graph)
        if "rope" in self.kernels:
            from briskgpt.engine.fast.rope import fuse_rotations

            fuse_rotations(graph)
        fuse.fuse_chunks(graph, self.linear)


def _holds_its_neighbours(key: Tensor, value: Tensor) -> bool:
    """Whether `value` is a slice that alone would keep the unrotated queries and keys in memory."""
    memory = value.untyped_storage()
    alone = memory.data_ptr() != key.untyped_storage().data_ptr()
    return alone and value.requires_grad and memory.nbytes() > value.nbytes


def fastest_attention(query: Tensor, key_heads: int, dropout: float) -> str:
    """Time forward and backward for queries like this one, laid out as the model lays them out."""
    B, H, T, D = query.shape
    sizes = [H * D, key_heads * D, key_heads * D]

    def trial(kernel: str) -> Callable[[], Any]:
        qkv = torch.randn(B * T, sum(sizes), device=query.device, dtype=query.dtype)
        inputs = [t.requires_grad_() for t in qkv.split(sizes, 1)]
        grad = torch.randn(B, T, H, D, device=query.device, dtype=query.dtype).transpose(1, 2)
        options: Any = {"dropout_p": dropout, "is_causal": True, "enable_gqa": key_heads < H}

        def run() -> Any:
            q, k, v = (t.view(B, T, -1, D).transpose(1, 2) for t in inputs)
            y = attend(kernel, q, k, v, **options)
            return join(torch.autograd.grad(y, inputs, grad))

        return run

    # Ours has no dropout, and is slow on wide heads.
    kernels = ["cudnn", "flash"] if dropout or D > 64 else ["cudnn", "flash", "triton"]
    job = f"attention {(B, T, H, key_heads, D)} {query.dtype} {dropout > 0}"
    return fastest(job, {kernel: partial(trial, kernel) for kernel in kernels})
