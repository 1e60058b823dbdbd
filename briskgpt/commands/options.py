"""The flags of the commands in this folder. They need no torch, so --help is quick."""

from dataclasses import dataclass

from briskgpt.engine.flags import key
from briskgpt.engine.inference.options import SharedOptions
from briskgpt.engine.settings import DTYPES, HUGE, Settings

TASKS = ("text", "answers", "hellaswag", "hellaswag_lm_eval", "lambada")


@dataclass
class ChatOptions(SharedOptions):
    """Talk to a model, which remembers the conversation. /clear forgets it, and Ctrl-D ends.

    usage: briskgpt chat [config.py ...] [--key=value ...]

      briskgpt chat --out_dir=out-faq
      briskgpt chat --init_from=HuggingFaceTB/SmolLM2-135M-Instruct --system="Be brief."
    """

    system: str = key("", "the system message, or FILE:path")
    encoding: str = key("utf-8", "text encoding of that file")


@dataclass
class PrepareOptions:
    """Turn files, folders or a named data set into token files.

    usage: briskgpt prepare SOURCE... [--key=value ...]

    A source is a file, a folder, a glob, hf:OWNER/NAME, or one of the named sets: shakespeare,
    shakespeare_char, python_docs, openwebtext, fineweb_edu, tinystories, wikitext103, enwik8.

      briskgpt prepare shakespeare_char
      briskgpt prepare notes/ 'code/**/*.py' --out=data/mine
      briskgpt prepare faq.csv --field=title,reply --out=data/faq
      briskgpt prepare corpus/ --tokenizer=bpe --vocab_size=8192 --out=data/corpus
      briskgpt prepare chats.jsonl --tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct --show=3
      briskgpt prepare 'hf:OWNER/NAME/data/train-*.parquet' --out=data/name
    """

    out: str = key("", "the folder to write; for a named set, data/NAME")
    tokenizer: str = key("", "gpt2 (the default), char, byte, bpe, or a folder or hub id")
    vocab_size: int = key(0, "how many tokens bpe learns", least=0, below=2**20)
    val_fraction: float = key(0.1, "the share for validation", least=0, most=1)
    val_dataset: str = key("", "files to validate on, in place of a share")
    exclude: str = key("", "globs to leave out, with commas between", adds_up=True)
    show: int = key(0, "print this many examples; then --out is optional", least=0, alone="3")
    encoding: str = key("utf-8", "of the files")
    field: str = key("", "the field of a record's text, or QUESTION,ANSWER")
    question: str = key("", "a record's question, by its fields: 'Claim: {claim}'")
    answer: str = key("", "and its answer: '{answers.text.0}'")
    separator: str = key("", "the text between the documents of a text file")
    seed: int = key(1337, "picks the documents for validation")
    overwrite: bool = key(False, "move token files that briskgpt did not write to overwritten/")


@dataclass
class EvalOptions:
    """Score a model: loss, perplexity and bits per byte on a text, or accuracy on a task.

    usage: briskgpt eval [config.py ...] [--key=value ...]

      briskgpt eval --init_from=out                                  (on the run's own data)
      briskgpt eval --init_from=gpt2 --dataset=shakespeare --stride=512 --json
      briskgpt eval --init_from=out --dataset=held_out.txt --val_fraction=1
      briskgpt eval --init_from=gpt2 --task=hellaswag
      briskgpt eval --init_from=out --task=answers --dataset=held_out.jsonl
    """

    init_from: str = key("resume", "resume (the run in out_dir), gpt2[-medium...], hub id or path")
    out_dir: str = key("out", "the run to score")
    dataset: str = key("", "a name, token files or your own files; for a task, its local file")
    task: str = key("text", "what to score", among=TASKS)
    val_fraction: float = key(0.1, "share of your own files to score; 1: all", least=0)
    encoding: str = key("utf-8", "text encoding of your own files")
    field: str = key("", "the field that holds the text, in files of records")
    question: str = key("", "a record as a question, as in 'Text: {text}'; the model's by default")
    answer: str = key("", "and as an answer, as in '{label}'")
    block_size: int = key(0, "tokens in a window; 0: the model's context", least=0)
    stride: int = key(0, "score every token, in windows this far apart; 0: whole windows", least=0)
    max_windows: int = key(0, "most windows, or examples of a task, to score; 0: all", least=0)
    json: bool = key(False, "print one JSON object")
    device: str = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: str = key("auto", "precision; auto: float32 for a task, or the run's own", among=DTYPES)
    exclude: str = key("", "globs of your own files to leave out, with commas", adds_up=True)
    max_new_tokens: int = key(0, "most tokens in an answer; 0: twice the wanted one's", least=0)
    labels: bool = key(True, "pick among the model's labels, if it has any; False: write freely")
    out: str = key("", "answers: write each example, and whether it was right, to this table")
    overwrite: bool = key(False, "move that file aside if it exists")
    val_dataset: str = ""  # no flags: those of a run, when it is scored on its own data
    objective: str = "sft"


@dataclass
class PredictOptions:
    """Write a table's rows again, each with the model's answer and, among labels, its probability.

    usage: briskgpt predict [config.py ...] [--key=value ...]

      briskgpt predict --out_dir=out-intents --dataset=new.csv --out=done.csv
    """

    init_from: str = key("resume", "resume (the run in out_dir), gpt2[-medium...], hub id or path")
    out_dir: str = key("out", "the run to open")
    dataset: str = key("", "the table: CSV, TSV, JSONL, JSON or parquet")
    out: str = key("", "the file to write, in the format that its suffix names")
    question: str = key("", "a row as a question, as in 'Text: {text}'; the model's by default")
    field: str = key("", "the column to ask about, if the question has one field")
    labels: bool = key(True, "pick among the model's labels, if it has any; False: write freely")
    max_new_tokens: int = key(500, "most tokens in an answer", least=0)
    encoding: str = key("utf-8", "text encoding of the table")
    overwrite: bool = key(False, "move the file to write aside if it exists")
    device: str = key("auto", "auto, cpu, mps, cuda or cuda:N")
    dtype: str = key("auto", "precision; auto: the answers of float32", among=DTYPES)


@dataclass
class ExportOptions:
    """Write a model for transformers, llama.cpp or Ollama. LoRA is merged into the weights.

    usage: briskgpt export [config.py ...] [--key=value ...]

      briskgpt export --init_from=out --format=hf --out=my-model
      briskgpt export --init_from=out --format=gguf --precision=q8_0 --out=my-model.gguf
    """

    init_from: str = key("resume", "resume (the run in out_dir), gpt2[-medium...], hub id or path")
    out_dir: str = key("out", "the run to export")
    out: str = key("", "the folder or file to write")
    format: str = key("auto", "auto: gguf if --out ends in .gguf", among=("auto", "hf", "gguf"))
    precision: str = key(
        "f32", "of the weights; q8_0 is for GGUF", among=("f32", "bf16", "f16", "q8_0")
    )
    overwrite: bool = key(False, "move an earlier export to overwritten/")


@dataclass
class EstimateOptions(Settings):
    """The memory, time and disk that a run would take. Takes any `train` command line.

    usage: briskgpt estimate [config.py ...] [--key=value ...]

      briskgpt estimate config/train_gpt2.py --card=A100-40GB --ranks=8
      briskgpt estimate --init_from=gpt2-xl --dataset=my_notes/ --lora_rank=8 --card=T4
    """

    card: str = key("", "a GPU by name, such as H100 or V100-32GB; empty: this machine")
    ranks: int = key(1, "number of processes, one for each GPU", least=1, most=HUGE)
    json: bool = key(False, "print one JSON object")


@dataclass
class BenchOptions(Settings):
    """Time this machine. With no part named: step, ladder (on a GPU) and sample.

    usage: briskgpt bench [step|ladder|sample|attention ...] [config.py ...] [--key=value ...]

      briskgpt bench                              the step of config/finetune_shakespeare.py
      briskgpt bench step config/train_gpt2.py --nanogpt=../nanoGPT
      briskgpt bench step --init_from=gpt2-xl     its shape only: nothing is downloaded
      briskgpt bench attention --plot=attention.png
    """

    steps: int = key(0, "steps to time; 0: 10 on a GPU, else 3", least=0)
    nanogpt: str = key("", "a nanoGPT checkout of yours, to time beside ours")
    longest: int = key(0, "attention: the longest sequence; 0: 16384 on a GPU, else 1024", least=0)
    plot: str = key("attention.png", "attention: where its plot goes")
    json: bool = key(False, "print one JSON object in place of tables")


@dataclass
class DoctorOptions:
    """What this machine can do, and whether its GPUs talk to each other correctly.

    usage: briskgpt doctor [--key=value ...]

      briskgpt doctor
      torchrun --standalone --nproc_per_node=8 -m briskgpt doctor
    """

    device: str = key("auto", "auto (every GPU), cpu, mps, cuda or cuda:N")
    backend: str = key("auto", "of torch.distributed; auto: nccl on GPUs, else gloo")


@dataclass
class CheckOptions(Settings):
    """Test the code in this tree, on a small model with random weights and random tokens.

    usage: briskgpt check [config.py ...] [--key=value ...]

      briskgpt check
      briskgpt check --arch=llama --optimizer=muon
      briskgpt check examples/z_loss.py       (a config file that edits the code)
      briskgpt check --device=cuda --attention=triton

    It takes the settings of `briskgpt train`, your own included, but picks the sizes and the
    learning rate itself. Without --arch it tests every architecture. A failure exits with 1.
    """


@dataclass
class ExplainOptions:
    """Walk one prompt or batch through a model, on the CPU in float32.

    usage: briskgpt explain [config.py ...] [--key=value ...]

      briskgpt explain --start="One, two, three, four" --layer=4
      briskgpt explain --init_from=HuggingFaceTB/SmolLM2-135M
      briskgpt explain --init_from=out --dataset=my_questions.jsonl
    """

    init_from: str = key("gpt2", "gpt2[-medium...], a hub id, a run's folder or a checkpoint")
    start: str = key("The cat sat on the mat. The dog sat on the mat.", "the prompt")
    dataset: str = key("", "take a batch of this data set instead of the prompt")
    field: str = key("auto", "its records' text, or QUESTION,ANSWER; auto: as in training")
    batch_size: int = key(2, "sequences in that batch", least=1)
    block_size: int = key(32, "tokens in a sequence, at most", least=1)
    seed: int = key(1337, "picks the sequences", least=0, below=2**31)
    top_k: int = key(3, "guesses to show at each position", least=1)
    layer: int = key(0, "the block to open up and to draw, counted from 0", least=0)
    out: str = key("attention.png", "the picture, as .png, .svg or .pdf; empty: none")


@dataclass
class CompareOptions:
    """Set runs side by side. Runs that differ only in seed are grouped: mean ± standard deviation.

    usage: briskgpt compare RUN... [--key=value ...]

      briskgpt compare out-baseline out-idea
      briskgpt compare out-base-seed* out-idea-seed* --json

    The verdict sets each group's final validation loss against the first group's, with a 95%
    confidence interval over seeds. The target is the first run's final validation loss. A run
    reaches it at its first evaluation that is as low. Seconds count training steps only.
    """

    out: str = key("compare.png", "the plot, as .png, .svg or .pdf; empty: none")
    against: str = key("", "the setting to plot the loss against; empty: the most varied one")
    json: bool = key(False, "print one JSON object, with whole diffs and curves")
