"""Write a model as one GGUF file, the format of llama.cpp."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from briskgpt.errors import UserError, notice
from data.tokenizer import Tokenizer
from data.vocabulary import merges_of, tokens_of
from model.build import Model, arch_of
from model.hf import as_others_expect
from model.llama import LlamaConfig

# llama.cpp has its own code for cutting text into words, and knows each way by a name.
WORD_RULES = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


def word_rule(tokenizer: Tokenizer) -> str:
    spec = tokenizer.spec
    first = spec.get("pre_tokenizer") or {}
    steps = first.get("pretokenizers", [first])
    rule = WORD_RULES.get(tuple(step.get("type") for step in steps))
    unusual = spec.get("normalizer") or any(step.get("add_prefix_space") for step in steps)
    if not rule or unusual or tokenizer.eot is None:
        raise UserError(
            "GGUF export needs byte pairs like GPT-2's or SmolLM's, or bytes, but this model has "
            f"{tokenizer}. Use --format=hf"
            + (
                ", or train on bytes."
                if tokenizer.kind == "char"
                else " and llama.cpp's converter."
            )
        )
    return rule


def add_tokenizer(writer: Any, tokenizer: Tokenizer) -> None:
    import gguf

    spec, kinds = tokenizer.spec, gguf.TokenType
    added = {
        token["id"]: kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        for token in spec.get("added_tokens", [])
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(word_rule(tokenizer))
    writer.add_token_list(tokens_of(spec))
    writer.add_token_types([int(added.get(i, kinds.NORMAL)) for i in range(tokenizer.vocab_size)])
    # llama.cpp insists on a merge. Bytes have none, so they get one for a byte that UTF-8 lacks.
    writer.add_token_merges(merges_of(spec) or ["ÿ ÿ"])
    writer.add_bos_token_id(tokenizer.eot)
    writer.add_eos_token_id(tokenizer.eot)
    writer.add_add_bos_token(False)


def add_shape(writer: Any, model: Model) -> None:
    config = model.config
    writer.add_context_length(config.block_size)
    writer.add_embedding_length(config.n_embd)
    writer.add_block_count(config.n_layer)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    if isinstance(config, LlamaConfig):
        writer.add_head_count_kv(config.n_kv_head)
        writer.add_rope_dimension_count(config.n_embd // config.n_head)
        writer.add_rope_freq_base(config.rope_theta)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        return
    writer.add_layer_norm_eps(config.norm_eps)
    if config.gelu != "tanh":
        notice("llama.cpp has tanh GELU and this model the exact one: logits will differ a little")


def pair_neighbours(weight: Tensor, D: int) -> Tensor:
    """Our rotary positions turn a head's channels i and i + D/2; llama.cpp's turn 2i and 2i + 1."""
    return weight.view(-1, 2, D // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def write_gguf(
    path: Path, model: Model, tokenizer: Tokenizer, precision: str, chat_template: str | None = None
) -> None:
    """`precision` is f32, f16 or q8_0. The model must have a row for each token, and no more."""
    try:
        import gguf
    except ImportError:
        raise UserError("Writing GGUF needs a package: pip install gguf") from None

    arch, config, types = arch_of(model), model.config, gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(path, arch)
    add_tokenizer(writer, tokenizer)
    add_shape(writer, model)
    if chat_template:
        writer.add_chat_template(chat_template)
    kind = "ALL_F32" if precision == "f32" else f"MOSTLY_{precision.upper()}"
    writer.add_file_type(gguf.LlamaFileType[kind])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config.n_layer)
    for ours, weight in as_others_expect(model, model.state_dict()).items():
        if not (name := names.get_name(ours, try_suffixes=(".weight", ".bias"))):
            raise UserError(f"llama.cpp's {arch} has no place for {ours}. Use --format=hf.")
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            weight = pair_neighbours(weight, config.n_embd // config.n_head)
        stored = types[precision.upper()]
        if weight.dim() == 1 or name == "position_embd.weight":  # llama.cpp wants these exact
            stored = types.F32
        elif stored == types.Q8_0 and weight.shape[1] % 32:  # it rounds in groups of 32
            stored = types.F16
        values = np.ascontiguousarray(weight.numpy())
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
