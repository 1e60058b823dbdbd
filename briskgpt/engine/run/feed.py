"""Which sequences a run reads: its share of each step, and fixed ones for evaluation."""

import random
from typing import Any

import numpy as np
import torch

from briskgpt.data.batches import IGNORE, Batch, Batches
from briskgpt.data.evaluation import eval_batch, identity
from briskgpt.data.tokens import Dataset
from briskgpt.engine import parallel
from briskgpt.engine.run.resolve import end_of
from briskgpt.engine.run.state import RunState
from briskgpt.engine.settings import Settings
from briskgpt.errors import UserError


def seed_everything(seed: int) -> None:
    if torch.cuda.is_initialized():  # torch.manual_seed notes its stack, at half a millisecond
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)
    else:
        torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class Feed:
    """Goes on from `state.position`, so a new batch size neither skips nor repeats any data."""

    def __init__(
        self, s: Settings, data: Dataset, batches: Batches, state: RunState, packed: bool
    ) -> None:
        self.s = s
        self.batches = batches
        self.state = state
        self.mix: Any = None  # the other sources: see mix.py
        packing = batches.packing
        if packing and 2 * packing.lost > packing.targets:
            raise UserError(
                f"At block_size={s.block_size}, {packing.lost / packing.targets:.0%} of the "
                "answers' tokens are out of reach of their question. Raise --block_size, if the "
                "model's context allows it, or shorten the answers."
            )
        self.end = end_of(s, state)

        seed_everything(s.seed)  # a fork's loader may draw at random
        count = s.eval_iters * s.batch_size
        self.val = eval_batch(data.val, s.block_size, count, packed)
        self.val_windows = identity(self.val) if count else ""
        mixed = Batches(data.train, s.block_size, s.seed + 1, True, packed)
        train = mixed.batch(0, min(len(self.val[0]), mixed.sequences_per_epoch))
        self.train = train[: 3 if packing and packing.apart else 2]
        self.target_share = float((batches.batch(0, 8)[1] != IGNORE).mean())

    @property
    def each(self) -> int:
        """The sequences in a step of one process."""
        return self.s.local_batch_size(parallel.world_size())

    def next_share(self) -> Batch:
        """Up to `each` sequences. The last processes get fewer if they do not divide evenly."""
        first, skipped = self.state.position, parallel.rank() * self.each
        if self.mix:
            whole, read = self.mix.batch(self.state.iter_num, self.batches, first, self.end)
            self.state.position += read
            return tuple(rows[skipped : skipped + self.each] for rows in whole)
        self.state.position = end = int(min(first + self.s.global_batch_size, self.end))
        start = min(first + skipped, end)
        return self.batches.batch(start, min(self.each, end - start))
