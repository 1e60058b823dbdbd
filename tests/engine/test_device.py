from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import tiny_model
from runs import refused
from torch.torch_version import TorchVersion

from briskgpt.cache import set_mark
from briskgpt.engine import cost
from briskgpt.engine.device import Hardware, check_build, choose, detect, has_bf16
from briskgpt.engine.flags import read_flags
from briskgpt.engine.run.start import Job, kernels_mark, make_plan
from briskgpt.engine.run.state import RunState
from briskgpt.engine.settings import Settings
from briskgpt.train import run_job

MACHINES = {
    "M60": Hardware("cuda:0", "Tesla M60", (5, 2)),
    "P100": Hardware("cuda:0", "Tesla P100-PCIE-16GB", (6, 0)),
    "V100": Hardware("cuda:0", "Tesla V100-SXM2-16GB", (7, 0)),
    "T4": Hardware("cuda:0", "Tesla T4", (7, 5)),
    "1660": Hardware("cuda:0", "NVIDIA GeForce GTX 1660", (7, 5)),
    "A100": Hardware("cuda:0", "NVIDIA A100-SXM4-80GB", (8, 0)),
    "3090": Hardware("cuda:0", "NVIDIA GeForce RTX 3090", (8, 6)),
    "4090": Hardware("cuda:0", "NVIDIA GeForce RTX 4090", (8, 9)),
    "H100": Hardware("cuda:0", "NVIDIA H100 80GB HBM3", (9, 0)),
    "MI300X": Hardware("cuda:0", "AMD Instinct MI300X", amd="gfx942"),
    "6800": Hardware("cuda:0", "AMD Radeon RX 6800", amd="gfx1030"),
    "MI50": Hardware("cuda:0", "AMD Instinct MI50", amd="gfx906"),
    "nameless": Hardware("cuda:0", "AMD Radeon Graphics", amd="gfx1151"),
    "Apple": Hardware("mps", "Apple GPU"),
    "CPU": Hardware("cpu", "x86_64 CPU"),
    "bf16 CPU": Hardware("cpu", "x86_64 CPU", cpu_bf16=True),
}


@pytest.mark.parametrize(
    "name, dtype, compile, reason",
    [
        ("M60", "float32", False, "it needs compute capability 7.0"),
        ("P100", "float32", False, "no bf16 units"),
        ("V100", "float16", True, "the loss is scaled"),
        ("T4", "float16", True, "no bf16 units"),
        ("1660", "float32", True, "no bf16 units"),
        ("A100", "bfloat16", True, "has bf16 units"),
        ("3090", "bfloat16", True, "has bf16 units"),
        ("4090", "bfloat16", True, "has bf16 units"),
        ("H100", "bfloat16", True, "the run is long enough"),
        ("MI300X", "bfloat16", True, "has bf16 units"),
        ("6800", "float32", True, "no bf16 units"),
        ("MI50", "float32", True, "no bf16 units"),
        ("nameless", "bfloat16", True, "has bf16 units"),
        ("Apple", "float32", False, "every Apple GPU"),
        ("CPU", "float32", False, "no bf16 units"),
        ("bf16 CPU", "bfloat16", False, "has bf16 units"),
    ],
)
def test_auto_on_each_machine(name, dtype, compile, reason):
    plan = choose(MACHINES[name], Settings())
    assert (plan.dtype, plan.fast, plan.compile) == (dtype, True, compile) and reason in str(plan)


@pytest.mark.parametrize(
    "name, slow", [("CPU", True), ("M60", True), ("T4", True), ("bf16 CPU", False), ("A100", False)]
)
def test_a_dtype_that_is_asked_for_is_honoured_with_a_notice_if_slow(name, slow):
    plan = choose(MACHINES[name], Settings(dtype="bfloat16"))
    assert plan.dtype == "bfloat16" and ("it will be slow" in str(plan)) == slow


def test_a_short_run_does_not_compile_unless_told_to():
    h100 = MACHINES["H100"]
    assert "compile=False (the run is too short" in str(choose(h100, Settings(), seconds=20))
    assert choose(h100, Settings(), seconds=600).compile
    assert not choose(h100, Settings(fast=False, compile=True), seconds=600).compile
    assert choose(h100, Settings(compile=True), seconds=20).compile
    assert "compile=False (Triton is not" in str(choose(replace(h100, triton=False), Settings()))


def test_a_run_of_middling_length_compiles_once_its_kernels_are_built():
    hw, model = MACHINES["H100"], tiny_model()
    s = Settings(block_size=16, batch_size=3, max_iters=15000)

    def compiles(**changes):
        return make_plan(hw, replace(s, **changes), {}, RunState(), model)[0].compile

    assert not compiles()
    set_mark(kernels_mark(hw, s, model))
    assert compiles() and not compiles(max_iters=1000) and not compiles(block_size=8)


@pytest.mark.slow
def test_a_compiled_run_leaves_that_mark(tiny_flags, tmp_path, monkeypatch, quick_inductor):
    monkeypatch.setenv("BRISKGPT_CACHE", str(tmp_path / "cache"))
    for on in False, True:
        flags = [*tiny_flags, f"--compile={on}", "--max_iters=1", f"--out_dir={tmp_path / str(on)}"]
        run = run_job(Job(read_flags(Settings, flags)))
        assert kernels_mark(run.job.hw, run.s, run.engine.model).exists() == on


@pytest.mark.parametrize(
    "name, asked, message",
    [
        ("M60", {"compile": True}, "compute capability 7.0. Use --compile=auto"),
        ("A100", {"fp8": True}, "8.9 or more.* NVIDIA A100"),
        ("Apple", {"attention": "flash"}, "not Apple GPU. Use --attention=auto"),
    ],
)
def test_what_a_machine_cannot_do_is_refused(name, asked, message):
    with refused(message):
        choose(MACHINES[name], Settings(**asked))


def test_a_build_with_no_kernels_for_the_card_is_refused_with_the_one_to_install():
    check_build("RTX 4090", (8, 9), ["sm_75", "sm_86"])
    check_build("RTX 5090", (12, 0), ["sm_90", "compute_90"])
    with refused("no kernels for the Tesla V100 .sm_70; it has sm_75, sm_80.* cu126"):
        check_build("Tesla V100", (7, 0), ["sm_75", "sm_80"])
    with refused("sm_120.* cu130"):
        check_build("RTX 5090", (12, 0), ["sm_50", "sm_90"])


def test_with_no_gpu_auto_is_the_cpu_and_others_are_refused(monkeypatch, train_tiny, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    assert detect("auto").device == "cpu"
    for name, message in ("cuda", "finds 0 GPUs"), ("mps", "no Apple GPU"), ("gpu", "not valid"):
        with refused(f"{message}. Use (--device=)?auto"):
            train_tiny(f"--device={name}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "version, device", [("2.13.1", "cpu"), ("2.9.0", "cpu"), ("2.14.0", "mps")]
)
def test_auto_takes_apples_gpu_only_from_torch_2_14(monkeypatch, capsys, version, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 2**33)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))

    assert detect("auto").device == device
    assert ("needs torch 2.14" in capsys.readouterr().err) == (device == "cpu")


@pytest.mark.parametrize(
    "hip, major, arch, wanted",
    [
        ("7.0", 9, "gfx90a:sramecc+:xnack-", True),
        ("7.0", 9, "gfx906:sramecc+:xnack-", False),
        ("7.0", 10, "gfx1030", False),
        (None, 7, "Tesla T4", False),
        (None, 8, "NVIDIA A100", True),
    ],
)
def test_bf16_goes_by_architecture_or_capability(monkeypatch, hip, major, arch, wanted):
    card = SimpleNamespace(name="A card", major=major, minor=0, gcnArchName=arch)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    assert has_bf16(torch.device("cuda:0")) == wanted


def test_the_memory_plan_counts_the_scores_that_mps_keeps():
    model, s = tiny_model(), Settings(block_size=16, n_embd=32)
    on_mps, on_cpu = (
        cost.memory(model, s, choose(MACHINES[name], s), 3)["activations"]
        for name in ("Apple", "CPU")
    )
    layers, sequences, heads = 2, 3, 2
    assert on_mps - on_cpu == layers * sequences * heads * 16 * 16 * 4


def test_flops_are_those_that_torch_counts():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model, x = tiny_model(vocab_size=512), torch.zeros(1, 16, dtype=torch.long)
    model.transformer.h[0].table = torch.nn.Embedding(9999, 32)  # a lookup is no matmul
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x).sum().backward()

    every, quarter = (16 * cost.flops_per_token(model, 16, share) for share in (1, 0.25))
    assert every == pytest.approx(counter.get_total_flops(), rel=0.03)
    assert every - quarter == 12 * 6 * 512 * 32
