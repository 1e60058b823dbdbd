"""Every setting of a training run. nanoGPT's keys keep their names, defaults and meanings."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from briskgpt.engine.flags import key
from briskgpt.errors import UserError
from briskgpt.paths import user_path

DTYPES = ("auto", "float32", "bfloat16", "float16")
ATTENTIONS = ("auto", "cudnn", "flash", "efficient", "math", "triton")
HUGE = 2**24  # no size is this large, and products of larger ones overflow
MAX_STEP_TOKENS = 2**28  # 4 GiB of inputs and targets


@dataclass
class Settings:
    """Train a GPT, or fine-tune one.

    usage: briskgpt train [config.py ...] [--key=value ...]      (in a clone: python train.py ...)

      briskgpt train config/quickstart.py
      briskgpt train --init_from=gpt2 --dataset=my_notes/ --epochs=3
      briskgpt train config/train_shakespeare_char.py
      briskgpt train --init_from=resume --out_dir=out
      torchrun --standalone --nproc_per_node=8 -m briskgpt train config/train_gpt2.py

    A fine-tune's defaults follow from its model and data, and the run prints them: 3 epochs (8 for
    labels) at learning_rate=1e-4 (1e-3 with LoRA), with a batch and a context to suit. Without
    LoRA, the smallest GPT-2 gets 2e-4 or 1e-3 on labels, and 8 epochs at 3e-4 on a text of up to 1M
    tokens. DPO gets 2 epochs at 1e-5 (1e-4 with LoRA). Below are the defaults of a new model.
    """

    # --help leads with these.
    MAIN = "init_from dataset out_dir field val_dataset objective mix lora_rank"
    MAIN += " epochs learning_rate batch_size block_size"

    # The run
    out_dir: str = key("out", "folder for checkpoints, logs and the report", commas=True)
    init_from: str = key("scratch", "scratch, resume, gpt2[-medium|-large|-xl], hub id or path")
    overwrite: bool = key(False, "move aside a run that out_dir already holds")
    seed: int = key(1337, "fixes the weights, the batches and dropout", least=0, below=2**31)
    max_iters: int = key(600000, "number of updates", least=0)
    epochs: float = key(0.0, "times through the data; 0: random windows", least=0, most=HUGE)
    recut: bool = key(False, "cut a text's windows at a new offset in each epoch")
    patience: int = key(0, "stop after this many evaluations with no new best; 0: never", least=0)
    train_minutes: float = key(0.0, "fit the schedule to this time; 0: off", least=0, most=HUGE)
    max_minutes: float = key(0.0, "stop and save after this long; 0: no limit", least=0)
    eval_interval: int = key(2000, "updates between evaluations", least=1)
    eval_iters: int = key(200, "most batches in an evaluation; 0: no validation", least=0)
    eval_only: bool = key(False, "evaluate once and change no file")
    always_save_checkpoint: bool = key(True, "save at every evaluation, not only at a new best")
    log_interval: int = key(1, "updates between log lines", least=1)
    sample_tokens: int = key(64, "length of the samples shown during a run; 0: none", least=0)
    sample_prompt: str = key("", "their prompt; empty: from the validation data", commas=True)
    keep_checkpoints: int = key(0, "also keep the weights of the last N evaluations", least=0)
    tensorboard_log: bool = key(False, "log to TensorBoard, in out_dir/tensorboard")
    wandb_log: bool = key(False, "log to Weights & Biases")
    wandb_project: str = key("owt", "its project", commas=True)
    wandb_run_name: str = key("gpt2", "its name for this run", commas=True)

    # The data
    dataset: str = key("openwebtext", "a name under data/, a prepared folder, or your own files")
    val_dataset: str = key("", "your own validation files; empty: a share of dataset")
    exclude: str = key("", "globs of your own files to leave out, with commas", adds_up=True)
    encoding: str = key("utf-8", "text encoding of your own files")
    field: str = key("", "in files of records, the fields to train on", commas=True)
    question: str = key("", "a record's question, by its fields: 'Claim: {claim}'", commas=True)
    answer: str = key("", "and its answer: '{answers.text.0}'", commas=True)
    labels: bool | str = key("auto", "whether the answers are a closed set")
    mix: str = key("", "SOURCE:SHARE,... of each step; self: the model's samples", adds_up=True)
    val_fraction: float = key(0.1, "share of your own files kept for validation", least=0, below=1)
    batch_size: int = key(12, "sequences in a step, for each accumulation step", least=1, most=HUGE)
    gradient_accumulation_steps: int = key(40, "over all processes", least=1, most=HUGE)
    block_size: int = key(1024, "context length: tokens in a sequence", least=1, most=HUGE)

    # The model (a loaded one brings its own shape)
    arch: str = key("gpt2", "gpt2, llama, speedrun, or another name in ARCHS")
    depth: int = key(0, "sets the shape, the batch and the rate at once; 0: off", least=0, most=256)
    n_layer: int = key(12, "number of blocks", least=1, most=HUGE)
    n_head: int = key(12, "attention heads in a block", least=1)
    n_kv_head: int = key(0, "llama: heads of keys and values; 0: n_head", least=0)
    n_embd: int = key(768, "embedding width", least=1, most=HUGE)
    dropout: float = key(0.0, "share of activations dropped in training", least=0, below=1)
    bias: bool = key(False, "gpt2: biases in the linear layers and norms")
    ablate: str = key("none", "speedrun: a technique to leave out")
    lora_rank: int = key(0, "train only a LoRA adapter of this rank; 0: none", least=0, most=HUGE)
    lora_alpha: float = key(0.0, "LoRA's scale is lora_alpha / lora_rank; 0: 2 x rank", least=0)
    lora_targets: str = key("", "the layers to adapt, by name; empty: all", adds_up=True)
    add_tokens: str = key("", "new tokens for a loaded model, with commas between", adds_up=True)

    # The optimizer
    objective: str = key("sft", "next tokens, or preference pairs", among=("sft", "dpo"))
    dpo_beta: float = key(0.1, "the higher, the closer DPO stays to its start", least=1e-4)
    optimizer: str = key("adamw", "for the blocks' matrices", among=("adamw", "muon"))
    learning_rate: float = key(6e-4, "the highest learning rate", least=0)
    weight_decay: float = key(0.1, "on matrices only", least=0)
    decay_to_start: float = key(0.0, "toward the loaded weights, in e-folds an epoch", least=0)
    embedding_lr_share: float = key(1.0, "the embeddings' share of the learning rate", least=0)
    layer_lr_decay: float = key(1.0, "a block's rate over that of the one above", least=0, most=1)
    average: bool = key(False, "judge a running mean of the weights, and keep that in best/")
    beta1: float = key(0.9, "AdamW's decay of the first moment", least=0, below=1)
    beta2: float = key(0.95, "AdamW's decay of the second moment", least=0, below=1)
    muon_momentum: float = key(0.95, "Muon's beta1; the speedrun has its own", least=0, below=1)
    grad_clip: float = key(1.0, "largest norm of the gradient; 0: no clipping", least=0)
    decay_lr: bool = key(True, "follow the schedule; False holds learning_rate throughout")
    schedule: str = key("cosine", "wsd: warm-up, stable, decay", among=("cosine", "wsd"))
    warmup_iters: int = key(2000, "updates of linear warm-up", least=0)
    lr_decay_iters: int = key(600000, "the update at which min_lr is reached", least=0)
    min_lr: float = key(6e-5, "the last learning rate", least=0)

    # The machine: these change speed and memory, and the result only by rounding (except fp8)
    device: str = key("auto", "auto, cpu, mps, cuda or cuda:N", commas=True)
    dtype: str = key("auto", "precision of the matmuls", among=DTYPES)
    compile: bool | str = key("auto", "build kernels for this model; auto: in long runs")
    fast: bool | str = key("auto", "use the fast engine; False: the plain one")
    micro_batch_size: int | str = key("auto", "sequences at once; auto: what fits", least=1)
    recompute: bool = key(False, "activation checkpointing: less memory, more time")
    shard: bool = key(False, "shard parameters and optimizer state over the processes (FSDP2)")
    attention: str = key("auto", "attention kernel", among=ATTENTIONS)
    cuda_graph: bool | str = key("auto", "replay the step as a CUDA graph; auto: for unedited code")
    fp8: bool = key(False, "8-bit matmuls where they measure faster; changes the results a little")
    deterministic: bool = key(False, "the same bits in every run on a GPU, at some cost in speed")
    backend: str = key("auto", "of torch.distributed; auto: nccl on GPUs, else gloo")
    profile: bool = key(False, "trace a few steps, and print where their time went")

    config: str = ""  # the last config file read, if any

    def __post_init__(self) -> None:
        for name in "out_dir", "init_from":
            written = str(getattr(self, name))
            path = user_path(written)
            setattr(self, name, str(path) if written.startswith("~") else written)  # ./x stays ./x

    @staticmethod
    def implied(given: dict[str, Any]) -> dict[str, Any]:
        """What `depth` stands for."""
        if not (depth := given.get("depth")):
            return {}
        n_embd = 64 * depth
        # Muon's update grows with the root of the width, so this keeps its spectral norm.
        at_768 = 4.5e-3 if given.get("optimizer") == "muon" else 6e-4
        return {
            "n_layer": depth,
            "n_embd": n_embd,
            "n_head": depth if depth % 2 else depth // 2,  # of 128 channels, where that divides
            "block_size": min(1024, 128 * depth),
            "batch_size": 2 * depth,
            "gradient_accumulation_steps": 1,
            "learning_rate": float(f"{at_768 * math.sqrt(768 / n_embd):.2g}"),
        }

    @property
    def checkpoint(self) -> Path:
        return Path(self.out_dir, "ckpt.pt")

    @property
    def global_batch_size(self) -> int:
        """Sequences in one step, over all processes."""
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def fp8_blocks(self) -> bool:
        """Whether `fp8` reaches past the head. LoRA's matmuls are too thin to gain by it."""
        return self.fp8 and not self.lora_rank

    @property
    def shares(self) -> dict[str, Fraction]:
        """Each source of `mix`, with its share of a step's sequences."""
        shares = {}
        for part in filter(None, self.mix.split(",")):
            source, _, share = part.strip().rpartition(":")
            if not (source and re.fullmatch(r"0?\.\d{0,8}[1-9]0{0,8}", share)) or source in shares:
                raise UserError(
                    f"--mix has {part!r}. Name each source once, with a share between 0 and 1, as "
                    "in --mix=self:0.2."
                )
            shares[source] = Fraction(share)
        return shares

    @property
    def main_share(self) -> Fraction:
        """What `mix` leaves to `dataset`."""
        return Fraction(1) - sum(self.shares.values())

    def local_batch_size(self, ranks: int) -> int:
        """Sequences of a step for one of `ranks` processes, rounded up."""
        return math.ceil(self.global_batch_size / ranks)

    def check(self) -> None:
        """Refuse settings that are fine alone and wrong together."""
        if "" in (self.out_dir, self.init_from, self.dataset):
            raise UserError(
                "out_dir, init_from or dataset is empty. Give each a value, or leave it out."
            )
        if (tokens := self.global_batch_size * self.block_size) >= MAX_STEP_TOKENS:
            raise UserError(
                f"batch_size x gradient_accumulation_steps x block_size is {tokens:,} tokens, and "
                f"a step must have fewer than {MAX_STEP_TOKENS:,}. Lower one of them."
            )
        if self.main_share <= 0:
            raise UserError("The shares in --mix leave nothing to --dataset. Lower them.")
        needs = {
            name: getattr(self, name) for name in ("lora_rank", "add_tokens", "decay_to_start")
        }
        needs |= {"mix=self": "self" in self.shares, "objective=dpo": self.objective == "dpo"}
        for name in filter(needs.get, needs if self.init_from == "scratch" else ()):
            raise UserError(f"{name} adapts a trained model. Add --init_from=gpt2.")
        if self.lora_targets and not self.lora_rank:
            raise UserError("lora_targets says where LoRA goes. Add --lora_rank=8.")
        if self.objective == "dpo" and (self.mix or self.question or self.shard):
            raise UserError("--objective=dpo takes no --mix, --question or --shard. Drop them.")
        if self.tensorboard_log and not find_spec("tensorboard"):
            raise UserError("--tensorboard_log=True needs a package: pip install tensorboard")
        if self.depth and self.init_from not in ("scratch", "resume"):
            raise UserError(
                f"depth={self.depth} sizes a new model, and {self.init_from} has its own size. "
                "Add --depth=0."
            )
        if self.shard and self.optimizer == "muon":
            raise UserError(
                "--shard=True cannot be used with --optimizer=muon, which needs whole matrices. "
                "Drop either."
            )
        if self.shard and (self.average or self.decay_to_start):
            raise UserError(
                "--shard=True has no room for --average or --decay_to_start. Drop them."
            )
        if self.attention == "triton" and self.dropout:
            raise UserError(
                f"--attention=triton has no dropout, but dropout={self.dropout}. Drop either."
            )
        if not self.eval_iters and (self.eval_only or self.patience):
            raise UserError(
                "eval_iters=0 turns validation off, but eval_only and patience need it. "
                "Raise --eval_iters."
            )
