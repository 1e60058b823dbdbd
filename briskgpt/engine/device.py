"""What this machine has (`detect`), and what to run on it (`choose`, a pure function)."""

import importlib.util
import os
import platform
import re
from dataclasses import dataclass, field, replace

import torch

from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError, notice

# compile turns them on
KERNELS = tuple("loss attention norm swiglu rope lora gelu overlap".split())
WORTH_COMPILING = 60.0  # seconds of training from which kernels save more than building them takes
WORTH_LOADING = 15.0  # the same for kernels that an earlier run has built
AMD_BF16 = r"gfx(908|90a|9[4-9].|1[1-9]..)"  # Instinct from the MI100 on, and Radeon from RDNA 3
# Before this, a matmul whose inner size is over 32,768, as in the head's backward pass, is wrong on
# an M1 or M2 (PyTorch issues 177116 and 193487).
MPS_TORCH = "2.14"  # torch.__version__ compares as a version, not as text


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu", "mps" or "cuda:N"
    name: str
    capability: tuple[int, int] = (0, 0)  # NVIDIA's compute capability; (0, 0) for all others
    memory: int = 0  # bytes that a run may use; 0 if unknown
    amd: str = ""  # an AMD card's architecture, such as gfx942
    cpu_bf16: bool = False  # the processor multiplies bf16 itself (AVX512-BF16 or AMX)
    triton: bool = True

    @property
    def cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def bf16(self) -> bool:
        """Whether it has bf16 units. torch.cuda.is_bf16_supported() also counts emulation."""
        return self.cpu_bf16 or self.capability >= (8, 0) or bool(re.match(AMD_BF16, self.amd))

    @property
    def runs_kernels(self) -> bool:
        """Whether our Triton kernels suit it."""
        return self.triton and self.capability >= (8, 0)


@dataclass
class Plan:
    device: str
    dtype: str
    fast: bool
    compile: bool
    reasons: dict[str, str] = field(default_factory=dict)
    brief: bool = False  # so short that time spent on setting up is not won back
    kernels: tuple[str, ...] = KERNELS  # `bench` tries fewer
    triton: bool = False  # whether those kernels can run here
    # Trained weights have outliers that FP8 rounds too coarsely: their forward pass stays in bf16.
    pretrained: bool = False

    @property
    def cuda(self) -> bool:
        return self.device.startswith("cuda")

    def __str__(self) -> str:
        return ", ".join(f"{k}={getattr(self, k)} ({why})" for k, why in self.reasons.items())


def detect(device: str = "auto") -> Hardware:
    if device == "auto":
        mps = torch.backends.mps.is_available() and "RANK" not in os.environ
        if mps and torch.__version__ < MPS_TORCH:
            notice("using the CPU: Apple's GPU needs torch 2.14, as earlier ones multiply wrongly")
            mps = False
        device = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if device == "cpu":
        threads = torch.get_num_threads()
        name = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
        return Hardware("cpu", name, cpu_bf16=torch.cpu._is_avx512_bf16_supported())
    if not re.fullmatch(r"mps|cuda(:\d+)?", device):
        raise UserError(f"device={device} is not valid. Use auto, cpu, mps, cuda or cuda:N.")
    if device == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("device=mps, but torch finds no Apple GPU. Use --device=auto.")
        return Hardware("mps", "Apple GPU", memory=torch.mps.recommended_max_memory())

    index = int(os.environ.get("LOCAL_RANK") or device.partition(":")[2] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        fix = "Name one that is there, and start one process for each" if count else ""
        raise UserError(
            f"device=cuda:{index}, but torch {torch.__version__} finds {count} GPUs. "
            f"{fix or 'Use --device=auto, or install a CUDA build of torch and its driver'}."
        )
    hw = _card(index)
    if not hw.amd:
        check_build(hw.name, hw.capability, torch.cuda.get_arch_list())
    torch.cuda.set_device(index)
    torch.set_float32_matmul_precision("high")  # TF32 where the card has it, as in nanoGPT
    return replace(hw, memory=free_memory(), triton=importlib.util.find_spec("triton") is not None)


def _card(index: int) -> Hardware:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:  # its major and minor are not a compute capability
        return Hardware(f"cuda:{index}", card.name, amd=card.gcnArchName.partition(":")[0])
    return Hardware(f"cuda:{index}", card.name, (card.major, card.minor))


def has_bf16(device: torch.device) -> bool:
    """Whether the device of a tensor has bf16 units. Without them bf16 is far slower than fp32."""
    return (_card(device.index) if device.type == "cuda" else detect(device.type)).bf16


def free_memory() -> int:
    """Bytes that this process can still take from its GPU, within any cap that it has."""
    free, total = torch.cuda.mem_get_info()
    cap = int(total * torch.cuda.get_per_process_memory_fraction())
    return min(free, cap - torch.cuda.memory_reserved())


def check_build(name: str, capability: tuple[int, int], built_for: list[str]) -> None:
    """Torch only warns of a card that it has no kernels for, then fails at the first one."""
    ours = capability[0] * 10 + capability[1]
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for)):
        # Machine code runs on later cards of its generation; PTX on every later card.
        if int(number) <= ours and (kind == "compute" or int(number) // 10 == capability[0]):
            return
    build = "cu126" if capability < (7, 5) else "cu130"
    raise UserError(
        f"This build of torch has no kernels for the {name} (sm_{ours}; it has "
        f"{', '.join(built_for)}). Install torch's {build} build, or use --device=cpu."
    )


def choose_dtype(hw: Hardware, asked: str, width: int) -> tuple[str, str]:
    """The precision and the reason."""
    kind = "card" if hw.cuda else "CPU"
    if hw.device == "mps":
        best, why = "float32", "works on every Apple GPU"
    elif hw.cpu_bf16 and width < 512:
        best, why = "float32", "small model"
    elif hw.bf16:
        best, why = "bfloat16", f"this {kind} has bf16 units"
    elif hw.capability >= (7, 0) and "GTX" not in hw.name:  # a GTX 16 is 7.5 with no tensor cores
        best, why = "float16", "this card has no bf16 units; the loss is scaled"
    else:
        best, why = "float32", f"this {kind} has no bf16 units"
    if asked == "auto":
        return best, why
    native = asked in ("float32", best) or hw.bf16 and (hw.cuda or asked == "bfloat16")
    slow = not native and hw.device != "mps"
    return asked, f"asked for; it will be slow, since {why}" if slow else "asked for"


def choose(hw: Hardware, s: Settings, seconds: float = float("inf"), built: bool = False) -> Plan:
    """Settle every `auto`, for a run of about `seconds`, whose kernels may be `built` already."""
    dtype, dtype_why = choose_dtype(hw, s.dtype, s.n_embd)
    fast, fast_why = _settle(s.fast, "", "the default here")
    brief = seconds < WORTH_COMPILING
    worth_it = s.fp8 or seconds >= (WORTH_LOADING if built else WORTH_COMPILING)

    impossible = _first(
        ((0, 0) < hw.capability < (7, 0), "it needs compute capability 7.0"),
        (hw.cuda and not hw.triton, "Triton is not installed"),
    )
    if s.compile is True and impossible:
        raise UserError(f"--compile=True cannot be honoured: {impossible}. Use --compile=auto.")
    unwise = _first(
        (not hw.cuda, "it gains little without a CUDA card"),
        (s.deterministic, "deterministic runs use torch's own kernels"),
        (not worth_it, "the run is too short to gain by it"),
    )
    compile, compile_why = _settle(s.compile, impossible or unwise, "the run is long enough")
    if not fast:
        compile, compile_why = False, "--compile, --recompute and --attention need the fast engine"

    if s.fp8 and not (fast and compile and dtype == "bfloat16" and hw.capability >= (8, 9)):
        raise UserError(
            "--fp8=True needs an NVIDIA card of compute capability 8.9 or more, bfloat16, the "
            f"fast engine and compile; this run has {hw.name}, {dtype}, {fast=}, {compile=}. "
            "Drop --fp8."
        )
    if s.attention not in ("auto", "math") and not hw.runs_kernels:
        raise UserError(
            f"--attention={s.attention} needs Triton and an NVIDIA card of compute capability "
            f"8.0 or more, not {hw.name}. Use --attention=auto."
        )
    reasons = {"device": hw.name, "dtype": dtype_why, "fast": fast_why, "compile": compile_why}
    triton = hw.runs_kernels and s.compile is not False
    pretrained = s.init_from != "scratch"
    return Plan(hw.device, dtype, fast, compile, reasons, brief, KERNELS, triton, pretrained)


def _first(*cases: tuple[bool, str]) -> str:
    return next((reason for holds, reason in cases if holds), "")


def _settle(asked: bool | str, against: str, otherwise: str) -> tuple[bool, str]:
    return (not against, against or otherwise) if asked == "auto" else (bool(asked), "asked for")
