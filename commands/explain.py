"""Walk one prompt or batch through a model, and show what each stage makes of it."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from briskgpt.errors import UserError, notice
from commands.show import check_picture, picture, print_table, printable
from engine.flags import key, read_flags

if TYPE_CHECKING:  # torch takes seconds to import, so it waits until the flags have been read
    from torch import Tensor, nn

    from data.tokenizer import Tokenizer
    from model.build import Model
    from model.load import Bundle

MOST_LABELS = 40  # a longer row's picture has positions on its axes, not tokens


@dataclass
class Options:
    """Walk one prompt or batch through a model, on the CPU in float32.

    usage: briskgpt explain [--key=value ...]

      briskgpt explain --start="One, two, three, four" --layer=4
      briskgpt explain --init_from=HuggingFaceTB/SmolLM2-135M
      briskgpt explain --init_from=out --dataset=my_questions.jsonl
    """

    init_from: str = key("gpt2", "gpt2[-medium...], a hub id, a run's folder or a checkpoint")
    start: str = key("The cat sat on the mat. The dog sat on the mat.", "the prompt")
    dataset: str = key("", "take a batch of this data set instead of the prompt")
    batch_size: int = key(2, "rows in that batch", least=1)
    block_size: int = key(32, "tokens in a row, at most", least=1)
    seed: int = key(1337, "picks the rows", least=0, below=2**31)
    top_k: int = key(3, "guesses to show at each position", least=1)
    layer: int = key(0, "the block to open up and to draw, counted from 0", least=0)
    out: str = key("attention.png", "the picture, as .png, .svg or .pdf; empty: none")


def spell(tokenizer: Tokenizer, token: int) -> str:
    """In quotes, so that spaces show. Part of a character is shown as bytes."""
    raw = tokenizer.token_bytes(token)
    try:
        return repr(raw.decode())
    except UnicodeError:
        return repr(raw)


def read_rows(o: Options, bundle: Bundle) -> tuple[Tensor, Tensor]:
    import torch

    from data.batches import IGNORE, Batches
    from data.sources import open_dataset

    tokenizer, context = bundle.need_tokenizer(), bundle.model.config.block_size
    if o.dataset:
        split, T = open_dataset(o.dataset, tokenizer).train, min(o.block_size, context)
        x, y = Batches(split, T, o.seed, epochs=True).rows(0, o.batch_size)
        return torch.tensor(x), torch.tensor(y)
    tokens = tokenizer.encode(o.start, special=True)
    if not 0 < len(tokens) <= context:
        raise UserError(
            f"The prompt has {len(tokens):,} tokens, and the model reads 1 to {context:,}. "
            "Change --start."
        )
    return torch.tensor([tokens]), torch.tensor([[*tokens[1:], IGNORE]])


def watch(model: Model, x: Tensor, layer: int) -> tuple[Tensor, list[list[str]], Tensor | None]:
    """One forward pass: the logits, a line a module, and block `layer`'s attention (H, T, T)."""
    import torch
    import torch.nn.functional as F
    from torch.overrides import TorchFunctionMode

    from model.build import blocks_of

    blocks, lines, attention = blocks_of(model), {}, []
    hidden = {m for block in blocks if block is not blocks[layer] for m in block.modules()}

    def shape(value: Any) -> str:
        return str(tuple(value.shape)) if isinstance(value, torch.Tensor) else ""

    def enter(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        lines[module] = [name, type(module).__name__, shape(inputs[0]) if inputs else ""]

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        own = ", ".join(f"{k} {shape(p)}" for k, p in module.named_parameters(recurse=False))
        lines[module] += [shape(output), f"{sum(p.numel() for p in module.parameters()):,}", own]

    class Spy(TorchFunctionMode):
        def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            inside = len(lines.get(blocks[layer], ())) == 3  # entered, and not yet left
            if f is F.scaled_dot_product_attention and inside:
                # Attention is weights @ v. With the identity for v, it returns its own weights.
                q, k, v, *more = args
                identity = torch.eye(v.shape[-2]).expand(*v.shape[:-1], -1)
                attention.append(f(q, k, identity, *more, **kwargs or {})[0])
            return f(*args, **kwargs or {})

    with ExitStack() as hooks, torch.no_grad(), Spy():
        for name, module in model.named_modules():
            if name and (module not in hidden or module in blocks):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(module.register_forward_hook(leave))
        logits = model(x)
    return logits, list(lines.values()), attention[0] if attention else None


def show_guesses(tokenizer: Tokenizer, x: Tensor, y: Tensor, logits: Tensor, top_k: int) -> None:
    log_p = logits.log_softmax(-1)  # (B, T, V)
    losses = -log_p.gather(-1, y.clamp(min=0)[..., None])[..., 0]
    best = log_p[..., : tokenizer.vocab_size].topk(min(top_k, tokenizer.vocab_size))
    for b in range(len(x)):
        rows: list[list[Any]] = [[f"row {b}", "id", "token", "target", "loss", "top guesses"]]
        for t, (token, target) in enumerate(zip(x[b].tolist(), y[b].tolist(), strict=True)):
            pairs = zip(best.indices[b, t].tolist(), best.values[b, t].exp().tolist(), strict=True)
            guesses = "  ".join(f"{spell(tokenizer, i)} {p:.0%}" for i, p in pairs)
            goal = [spell(tokenizer, target), f"{losses[b, t]:.2f}"] if target >= 0 else ["-", "-"]
            rows.append([t, token, spell(tokenizer, token), *goal, guesses])
        print_table(rows)
    counted = losses[y >= 0]
    print(f"{len(counted)} of {y.numel()} targets count; - marks a question, padding or the end.")
    if len(counted):
        print(f"Their mean loss is {counted.mean():.4f}; guessing evenly would score ", end="")
        print(f"ln {logits.shape[-1]:,} = {math.log(logits.shape[-1]):.4f}.")


def draw(attention: Tensor, labels: list[str], title: str, path: str) -> None:
    H, T, _ = attention.shape
    across = math.ceil(H**0.5)
    down, side = math.ceil(H / across), max(2.5, 0.12 * min(T, MOST_LABELS))
    with picture(path, side * across + 2, side * down + 1.2) as figure:
        for h in range(H):
            axes = figure.add_subplot(down, across, h + 1, title=f"head {h}")
            image = axes.imshow(attention[h].numpy(), vmin=0, vmax=1, cmap="Blues")
            if T <= MOST_LABELS:
                axes.set_xticks(range(T), labels if h + across >= H else [], rotation=90)
                axes.set_yticks(range(T), [] if h % across else labels)
            axes.tick_params(labelsize=7, length=0)
        figure.colorbar(image, ax=figure.axes, shrink=0.5)
        figure.suptitle(title)
        figure.supylabel("this token gathers ...")
        figure.supxlabel("... from these")


def main(argv: list[str]) -> None:
    given = read_flags(Options, argv)
    o = Options(**given)
    if o.dataset and "start" in given:
        raise UserError("--start and --dataset both name the text. Drop either.")
    check_picture(o.out)

    from model.build import blocks_of
    from model.load import load

    bundle = load(o.init_from)
    model, tokenizer = bundle.model, bundle.need_tokenizer()
    if o.layer >= (count := len(blocks_of(model))):
        raise UserError(f"layer={o.layer}, but the model has {count} blocks. Use 0 to {count - 1}.")
    x, y = read_rows(o, bundle)
    logits, lines, attention = watch(model, x, o.layer)

    print(f"1. Text becomes ids, by {tokenizer}: B={len(x)}, T={x.shape[1]}.\n")
    print_table([[f"row {b}", repr(tokenizer.decode(row))] for b, row in enumerate(x.tolist())])
    weights = sum(p.numel() for p in model.parameters())
    print(
        f"2. The ids pass through the model: {weights:,} parameters, a shared one counted once.\n"
    )
    print_table([["module", "kind", "in", "out", "parameters", "its own"], *lines])
    print("3. Each position guesses the next token. Its loss is -ln(the target's probability).\n")
    show_guesses(tokenizer, x, y, logits, o.top_k)
    if o.out and attention is None:
        notice(f"no picture: block {o.layer} does not call scaled_dot_product_attention")
    elif o.out and attention is not None:
        labels = [spell(tokenizer, token) for token in x[0].tolist()]
        draw(attention, labels, printable(f"Attention in block {o.layer} of {o.init_from}"), o.out)
