"""Open a model by any of its names: a hub id, a Hugging Face folder, a run or a ckpt.pt."""

import hashlib
import json
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from briskgpt.errors import UserError
from briskgpt.hub import find_file
from data.tokenizer import Tokenizer, find_tokenizer, load_tokenizer, tokenizer_from_dict
from model import hf
from model.build import Model, arch_of, model_with
from model.lora import add_lora, lora_layers, merge_lora

FORMAT = 1  # of ckpt.pt, and of briskgpt.json in a Hugging Face folder; nanoGPT's files have none
NANOGPT_ARGS = ("n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout")


@dataclass
class Bundle:
    """A model and what it takes to use it."""

    model: Model
    tokenizer: Tokenizer | None  # None if the files do not say
    template: str | None = None  # how a question is put to a model tuned on answers
    source: str = "scratch"  # where the weights were found
    base: dict[str, str] | None = None  # for LoRA: the frozen model's `source` and `checksum`

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(
                f"{self.source} does not carry its tokenizer. Put the data's meta.pkl beside a "
                "nanoGPT checkpoint, or tokenizer.json in a Hugging Face folder."
            )
        return self.tokenizer


def load(source: str, merge: bool = True, **changes: Any) -> Bundle:
    """The model at `source`, in fp32 on the CPU. `changes` replace fields of its config.

    A run's folder means its best/ weights if it has them. LoRA is merged unless merge=False.
    """
    path = Path(source).expanduser()
    path = next((p for p in (path / "best", path / "ckpt.pt") if p.exists()), path)
    if path.is_file():
        bundle = from_checkpoint(read_checkpoint(path), path, **changes)
    elif path.suffix == ".pt":
        raise UserError(f"There is no file {path}. Check the path.")
    else:
        bundle = _from_folder(str(path) if path.exists() else source, changes)
    if merge and bundle.base:
        merge_lora(bundle.model)
        bundle.base = None
    return bundle


def _check_format(stored: dict[str, Any], path: Path) -> None:
    if stored.get("format", 0) > FORMAT:
        raise UserError(
            f"{path} has format {stored['format']}, and this release reads up to {FORMAT}. "
            "Upgrade briskgpt."
        )


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only: nothing in the file is ever run."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not a file of tensors and plain values, and opening it could run code. "
            "Name a ckpt.pt that briskgpt or nanoGPT wrote, or a model's folder."
        ) from None
    except (RuntimeError, EOFError, ValueError, KeyError, IndexError, OSError) as error:
        raise UserError(
            f"{path} is cut short or is not a checkpoint ({type(error).__name__}). "
            "Copy it again, or start from the run's best/ folder."
        ) from None
    if not isinstance(stored, dict) or not {"model", "model_args"} <= stored.keys():
        raise UserError(f"{path} has no `model` and `model_args`. Name a run's ckpt.pt.")
    _check_format(stored, path)
    return stored


def from_checkpoint(stored: dict[str, Any], path: Path, **changes: Any) -> Bundle:
    weights = {k.removeprefix("_orig_mod."): v for k, v in stored["model"].items()}
    if stored.get("base"):
        rank = stored["config"]["lora_rank"]
        model = _with_adapter(stored["base"], rank, weights, str(path), changes).model
    else:
        args = stored["model_args"] | stored.get("more_args", {}) | changes
        model = model_with(stored.get("arch", "gpt2"), args, weights, str(path))
    if "tokenizer" in stored:
        tokenizer: Tokenizer | None = tokenizer_from_dict(stored["tokenizer"])
    else:
        tokenizer = _nanogpt_tokenizer(stored, path)
    return Bundle(model, tokenizer, stored.get("template"), str(path), stored.get("base"))


def _nanogpt_tokenizer(stored: dict[str, Any], path: Path) -> Tokenizer | None:
    """nanoGPT keeps a character model's alphabet with the data, and assumes GPT-2's otherwise."""
    from data.tokens import read_tokenizer

    size = stored["model_args"]["vocab_size"]
    for folder in path.parent, Path("data", stored.get("config", {}).get("dataset", "")):
        tokenizer = read_tokenizer(folder) if folder.is_dir() else None
        if tokenizer and tokenizer.vocab_size == size:
            return tokenizer
    return load_tokenizer("gpt2") if size in (50257, 50304) else None


def _from_folder(source: str, changes: dict[str, Any]) -> Bundle:
    # Ask only for files that should be there, so that a cached model needs no network.
    plain, notes = find_file(source, "config.json"), {}
    ours = not plain or "briskgpt_args" in hf.read_json(plain)
    if ours and (path := find_file(source, "briskgpt.json")):
        _check_format(notes := hf.read_json(path), path)
    if not plain and (path := find_file(source, "adapter_config.json")):
        config, file = hf.read_json(path), find_file(source, "adapter_model.safetensors")
        if not file or not notes.get("base"):
            raise UserError(
                f"{source} is not an adapter that briskgpt saved. "
                "Merge it with peft's merge_and_unload, and name the result."
            )
        weights = {k.removeprefix(hf.ADAPTER_PREFIX): v for k, v in hf.read_tensors(file).items()}
        bundle = _with_adapter(notes["base"], config["r"], weights, source, changes)
        return Bundle(bundle.model, bundle.tokenizer, notes["template"], source, notes["base"])
    model = hf.read_model(source, **changes)
    tokenizer = find_tokenizer(source)
    if tokenizer is None and model.config.vocab_size in (50257, 50304):
        tokenizer = load_tokenizer("gpt2")
    return Bundle(model, tokenizer, notes.get("template"), source)


def _checksum(model: Model) -> str:
    """Of a few values of each weight: enough to tell two trained models apart, in no time."""
    values = torch.cat([p.detach().flatten()[:64] for p in model.parameters()])
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]


def start_lora(bundle: Bundle, rank: int) -> None:
    """Give a loaded model an adapter. Only that is saved, so note which model it belongs to."""
    path = Path(bundle.source)
    source = str(path.resolve()) if path.exists() else bundle.source
    bundle.base = {"source": source, "checksum": _checksum(bundle.model)}
    add_lora(bundle.model, rank)


def _with_adapter(
    base: dict[str, str],
    rank: int,
    weights: dict[str, Tensor],
    origin: str,
    changes: dict[str, Any],
) -> Bundle:
    bundle = load(base["source"], **changes)
    if _checksum(bundle.model) != base["checksum"]:
        raise UserError(
            f"{origin} is an adapter for {base['source']}, whose weights have changed since. "
            "Put the earlier weights back there."
        )
    add_lora(bundle.model, rank)
    wanted = {k: p.shape for k, p in bundle.model.named_parameters() if p.requires_grad}
    if wanted != {k: v.shape for k, v in weights.items()}:
        raise UserError(
            f"{origin} does not hold an adapter of rank {rank} for every matrix of "
            f"{base['source']}. Restore its files."
        )
    bundle.model.eval().load_state_dict(weights, strict=False)
    return bundle


def describe(bundle: Bundle) -> dict[str, Any]:
    """The entries of ckpt.pt that `from_checkpoint` needs, but for the weights."""
    args = asdict(bundle.model.config)
    return {
        "format": FORMAT,
        "arch": arch_of(bundle.model),
        # nanoGPT passes model_args straight to its config, which knows no other keys.
        "model_args": {k: v for k, v in args.items() if k in NANOGPT_ARGS},
        "more_args": {k: v for k, v in args.items() if k not in NANOGPT_ARGS},
        "tokenizer": bundle.need_tokenizer().to_dict(),
        "template": bundle.template,
        "base": bundle.base,
    }


def weights_name(bundle: Bundle) -> str:
    return "adapter_model.safetensors" if lora_layers(bundle.model) else "model.safetensors"


def write_folder(folder: Path, bundle: Bundle, weights: dict[str, Tensor], **notes: str) -> None:
    """Fill `folder` with a Hugging Face model (for LoRA, a PEFT adapter) that has `weights`."""
    tokenizer = bundle.need_tokenizer()
    tokenizer.save(folder)
    if bundle.base:
        hf.write_adapter_config(folder, bundle.model, bundle.base["source"])
    else:
        hf.write_config(folder, bundle.model, tokenizer.eot)
    ours = {"format": FORMAT, "template": bundle.template, "base": bundle.base}
    (folder / "briskgpt.json").write_text(json.dumps(ours, indent=2))
    hf.write_weights(folder / weights_name(bundle), bundle.model, weights, **notes)
