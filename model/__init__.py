"""The models. `from briskgpt.model.load import load` opens a trained one."""

from model.gpt import GPT, GPTConfig
from model.llama import Llama, LlamaConfig

__all__ = ["GPT", "GPTConfig", "Llama", "LlamaConfig"]
