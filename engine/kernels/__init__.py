"""Triton kernels. Each does in one pass over memory what its plain twin does in several."""

import os

# Keep a * b + c one instruction. Triton 3.9 warns that later versions will not unless asked.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
