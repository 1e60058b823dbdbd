"""Read and write Hugging Face folders: config.json and safetensors, or a PEFT adapter."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from briskgpt.errors import UserError
from briskgpt.hub import SHORT_NAMES, find_file
from model.build import Model, arch_of, model_with
from model.lora import lora_layers

# Our config's field: the name that config.json has for it.
NAMES = {
    "gpt2": {
        "block_size": "n_positions",
        "vocab_size": "vocab_size",
        "n_layer": "n_layer",
        "n_head": "n_head",
        "n_embd": "n_embd",
        "n_inner": "n_inner",
        "norm_eps": "layer_norm_epsilon",
    },
    "llama": {
        "block_size": "max_position_embeddings",
        "vocab_size": "vocab_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_embd": "hidden_size",
        "n_kv_head": "num_key_value_heads",
        "n_inner": "intermediate_size",
        "norm_eps": "rms_norm_eps",
        "rope_theta": "rope_theta",
        "tied": "tie_word_embeddings",
    },
}
# Options of transformers' models that ours have one value for.
FIXED: dict[str, dict[str, Any]] = {
    "gpt2": {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    },
    "llama": {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
}
GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "erf"}
# transformers stores these four as (in, out); nn.Linear has (out, in).
CONV1D = ("attn.c_attn.weight", "attn.c_proj.weight", "mlp.c_fc.weight", "mlp.c_proj.weight")
# OpenAI's four sizes (layers, heads, width), so that their shapes need no network.
OPENAI = {
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
}
ADAPTER_PREFIX = "base_model.model."


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore the file.") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None


def read_config(source: str) -> tuple[str, dict[str, Any]]:
    """The architecture and the config's fields, from a folder or a hub id."""
    if source in OPENAI and not Path(source).is_dir():
        layers, heads, width = OPENAI[source]
        shape = {"n_layer": layers, "n_head": heads, "n_embd": width, "vocab_size": 50257}
        return "gpt2", shape | {"block_size": 1024, "gelu": "tanh"}
    path = find_file(source, "config.json")
    if path is None:
        raise UserError(
            f"{source} has no ckpt.pt, best/ or config.json. "
            "Name a run's folder, a checkpoint or a Hugging Face model."
        )
    config = read_json(path)
    arch = config.get("model_type", "gpt2")
    if arch not in NAMES:
        raise UserError(f"{source} is a {arch!r} model. Use one of type {' or '.join(NAMES)}.")
    wanted = dict(FIXED[arch])
    args = dict(config.get("briskgpt_args", {}))  # fields that only we have, a fork's included
    if arch == "gpt2":
        activation = config.get("activation_function", "gelu_new")
        wanted["activation_function"] = activation if activation in GELUS else "gelu_new"
        args["gelu"] = GELUS.get(activation)
    else:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        config = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, **config, **rope}
        head_size = config.get("hidden_size", 0) // config.get("num_attention_heads", 1)
        wanted |= {"rope_type": "default", "type": "default", "head_dim": head_size}
    for key, value in wanted.items():
        if config.get(key) not in (None, value):
            raise UserError(f"{source} has {key}={config[key]!r}. Only {value!r} is supported.")
    theirs = {ours: config.get(name) for ours, name in NAMES[arch].items()}
    return arch, args | {name: value for name, value in theirs.items() if value is not None}


def read_model(source: str, **changes: Any) -> Model:
    arch, args = read_config(source)
    if single := find_file(source, "model.safetensors"):
        files = {single.name: single}
    elif index := find_file(source, "model.safetensors.index.json"):
        names = set(read_json(index).get("weight_map", {}).values())
        files = {name: path for name in names if (path := find_file(source, name))}
        if missing := names - files.keys():
            raise UserError(f"{source} lacks its shard {min(missing)}. Copy or download it again.")
    else:
        raise UserError(
            f"{source} has no model.safetensors. Save it with transformers' save_pretrained."
        )
    weights = {k: v for path in files.values() for k, v in read_tensors(path).items()}
    if arch == "gpt2":
        prefix = "transformer." * ("wte.weight" in weights)  # OpenAI's files leave it out
        weights = {prefix + k: v.T if k.endswith(CONV1D) else v for k, v in weights.items()}
        if not args.get("bias", True):  # saved as zeros, unless trained elsewhere since
            args["bias"] = any(v.any() for k, v in weights.items() if k.endswith(".bias"))
    return model_with(arch, args | changes, weights, source)


def write_config(folder: Path, model: Model, eot: int | None) -> None:
    arch, args = arch_of(model), asdict(model.config)
    config = {theirs: args.pop(ours) for ours, theirs in NAMES[arch].items()} | FIXED[arch]
    config |= {"model_type": arch, "bos_token_id": eot, "eos_token_id": eot}
    dropout = args.pop("dropout")
    if arch == "gpt2":
        config |= {
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": "gelu_new" if args.pop("gelu") == "tanh" else "gelu",
            "n_inner": config["n_inner"] or None,
            "n_ctx": config["n_positions"],  # llama.cpp's converter reads this name
        }
        config |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    else:
        config["architectures"] = ["LlamaForCausalLM"]
    (folder / "config.json").write_text(json.dumps(config | {"briskgpt_args": args}, indent=2))


def as_others_expect(model: Model, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers and llama.cpp store a tied matrix once, and their GPT-2 always has biases."""
    tied = "lm_head.weight" not in dict(model.named_parameters())
    weights = {k: v for k, v in weights.items() if not (tied and k == "lm_head.weight")}
    biased = (*CONV1D, "ln_1.weight", "ln_2.weight", "ln_f.weight")
    for name in [k for k in weights if arch_of(model) == "gpt2" and k.endswith(biased)]:
        weights.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(weights[name])))
    return weights


def write_weights(path: Path, model: Model, weights: dict[str, Tensor], **notes: str) -> None:
    """Write `weights`, a state dict of `model` (for LoRA, its adapter's), under their names."""
    if lora_layers(model):
        weights = {ADAPTER_PREFIX + k: v for k, v in weights.items()}
    else:
        weights = as_others_expect(model, weights)
        if arch_of(model) == "gpt2":
            weights = {k: v.T if k.endswith(CONV1D) else v for k, v in weights.items()}
    try:
        weights = {k: v.contiguous().cpu() for k, v in weights.items()}
        save_file(weights, path, {"format": "pt"} | notes)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from None


def write_adapter_config(folder: Path, model: Model, base: str) -> None:
    layers = lora_layers(model)
    first = next(iter(layers.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": SHORT_NAMES.get(base, base),
        "r": first.lora_A.out_features,
        "lora_alpha": round(first.scale * first.lora_A.out_features),
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        "fan_in_fan_out": arch_of(model) == "gpt2",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
