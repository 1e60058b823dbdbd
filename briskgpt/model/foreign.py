"""Any other causal model that transformers knows, run by transformers' code.

Nothing here names a family. What differs between them is measured, once, by `wrapped`.
"""

import io
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from briskgpt.errors import UserError
from briskgpt.model.cache import Cache
from briskgpt.model.lora_targets import is_linear
from briskgpt.model.parts import evaluating, hooks_of
from briskgpt.terminal import brief

FOREIGN = "transformers"  # the architecture's name
COARSE_LOGIT = 256  # from here bf16 counts in twos. Pythia-70M's are near 1,000: in eights
# Our config's field: the name that most of transformers' families have for it.
USUAL_NAMES = {
    "block_size": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_kv_head": "num_key_value_heads",
    "n_inner": "intermediate_size",
}


class Foreign(nn.Module):
    """transformers' model, called as ours are. The two share their layers, under the same names."""

    theirs: Any
    needs_fp32 = False  # whether half precision would round its logits into noise

    def __init__(self, theirs: nn.Module) -> None:
        super().__init__()
        shared = "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"
        vars(self).update({name: vars(theirs)[name] for name in shared}, theirs=theirs)

    @property
    def config(self) -> Any:
        text = self.theirs.config.get_text_config()
        values, other = text.to_dict(), text.attribute_map
        sizes = {ours: values.get(other.get(name, name)) for ours, name in USUAL_NAMES.items()}
        return SimpleNamespace(**{k: v for k, v in sizes.items() if type(v) is int and v > 0})

    @property
    def lm_head(self) -> Any:
        return self.theirs.get_output_embeddings()

    def forward(
        self, tokens: Tensor, cache: Cache | None = None, positions: Tensor | None = None
    ) -> Tensor:
        return self._call(self.theirs, tokens, cache, positions).logits

    def _call(self, module: Any, tokens: Tensor, cache: Any, positions: Tensor | None) -> Any:
        """transformers keeps packed examples apart where position_ids restart, or else it fails
        engine/packing.py's test. Its own cache, of whatever kind, rides in ours."""
        self.theirs.training = self.training
        more = {} if positions is None else {"position_ids": positions}
        if cache is None:
            with nullcontext() if more or torch.compiler.is_compiling() else _not_packed():
                return module(input_ids=tokens, use_cache=False, return_dict=True, **more)
        from transformers.generation.utils import ALL_CACHE_NAMES

        cache.advance(tokens.shape[1])
        more |= cache.layers.get(self, {})
        output = module(input_ids=tokens, use_cache=True, return_dict=True, **more)
        cache.layers[self] = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        return output


class ForeignWithHead(Foreign):
    """One whose logits are a linear layer's, scaled and capped. That can run in chunks."""

    scale, cap = 1.0, 0.0

    def forward(
        self, tokens: Tensor, cache: Cache | None = None, positions: Tensor | None = None
    ) -> Tensor:
        return self.head(self.body(tokens, cache, positions))

    def body(
        self, tokens: Tensor, cache: Cache | None = None, positions: Tensor | None = None
    ) -> Tensor:
        return self._call(self.theirs.base_model, tokens, cache, positions)[0]

    def head(self, x: Tensor) -> Tensor:
        logits = self.lm_head(x) if self.scale == 1 else self.lm_head(x) * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


def _not_packed() -> Any:
    """Or transformers would look, and wait for the GPU at every step to see the answer."""
    return patch(
        "transformers.masking_utils.find_packed_sequence_indices", lambda _: None, create=True
    )


def wrapped(theirs: Any) -> Foreign:
    """Refuses a model that sees the future, and offers a head where that gives the same logits."""
    whole, split = Foreign(theirs), ForeignWithHead(theirs)
    if theirs.device.type == "meta":  # only its sizes are wanted
        return split
    tokens = torch.arange(10, 26, device=theirs.device).view(2, 8) % whole.config.vocab_size
    tokens[1, :4] = tokens[0, :4]
    with evaluating(whole), evaluating(theirs), torch.random.fork_rng([]), trying("run"):
        a, b = whole(tokens)[:, :4].nan_to_num(neginf=0)
        if (a - b).abs().max() > max(1e-4, 8 * torch.finfo(a.dtype).eps) * a.abs().max():
            raise UserError(f"{type(theirs).__name__} sees later tokens here. Use a causal model.")
        whole.needs_fp32 = split.needs_fp32 = bool(a.amax(-1).abs().max() >= COARSE_LOGIT)
        return split if _fit_head(whole, split, tokens) else whole


def _fit_head(whole: Foreign, split: ForeignWithHead, tokens: Tensor) -> bool:
    """Put known values in place of the head's output, and see what the model makes of them."""
    if not isinstance(head := split.lm_head, nn.Linear) or whole.theirs.base_model is whole.theirs:
        return False
    known = torch.linspace(-100, 100, head.out_features, device=tokens.device)
    known[0], known[1], inputs = 2**-10, 2**30, []

    def replace(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        inputs.append(args[0])
        return known.expand_as(output).clone()

    with head.register_forward_hook(replace):
        logits = whole(tokens)
        small, large = logits[0, 0, :2].tolist()
        split.scale, split.cap = round(small * 2**10, 7), large if large < 2**15 else 0.0
        found = split(tokens)
    pairs = [inputs, (logits, found)]
    return all(len(p) == 2 and p[0].shape == p[1].shape and torch.allclose(*p) for p in pairs)


@contextmanager
def trying(verb: str) -> Iterator[None]:
    """One line for any error of transformers', and none of its progress bars and reports."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        why = f"{type(error).__name__}: {brief(error, 200)}"
        raise UserError(f"transformers cannot {verb} the model ({why}). Check its files.") from None
    finally:
        logging.disable(before)


def their_class(config: dict[str, Any]) -> tuple[Any, Any]:
    """The class and the config that AutoModelForCausalLM would take for this config.json."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, __version__

    kind = config.get("model_type", "gpt2")
    if kind in CONFIG_MAPPING and CONFIG_MAPPING[kind] in MODEL_FOR_CAUSAL_LM_MAPPING:
        with trying("configure"), TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | {"model_type": kind}))
            full = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            full._attn_implementation = full._experts_implementation = None  # may name hub code
            model = MODEL_FOR_CAUSAL_LM_MAPPING[type(full)]
        if not full.is_encoder_decoder:
            is_text = model.config_class is full.sub_configs.get("text_config")
            return model, full.get_text_config() if is_text else full
    raise UserError(
        f"transformers {__version__} has no decoder-only language model of type {kind!r}, and a "
        "repository's own code is never run. Upgrade transformers, or use another model."
    )


def their_json(theirs: Any) -> dict[str, Any]:
    """The config.json of transformers' model."""
    config = json.loads(theirs.config.to_json_string()) | {"architectures": [type(theirs).__name__]}
    return {k: v for k, v in config.items() if k not in ("auto_map", "dtype", "_name_or_path")}


def new_theirs(config: dict[str, Any]) -> Any:
    model, full = their_class(config)
    with trying("build"):
        return model._from_config(full, dtype=torch.float32)


def is_theirs(module: Any) -> bool:
    """Whether it is a model of transformers', with just the layers that its config makes."""

    def layers(model: nn.Module) -> list[Any]:
        shapes = {name: p.shape for name, p in model.named_parameters()}
        return [shapes, {name: is_linear(m) or type(m) for name, m in model.named_modules()}]

    if not type(module).__module__.startswith("transformers.models."):
        return False
    hooks = (h for m in module.modules() for h in hooks_of(m))
    if not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
        return False
    with torch.device("meta"):
        return layers(module) == layers(new_theirs(their_json(module)))
