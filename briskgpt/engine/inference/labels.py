"""Which of a set of labels is likeliest to follow a prompt. The reference is to score every one.

The labels form a tree, which is searched best first. Each further token can only lower a label's
probability, so a branch that has fallen below a whole label is never read, and a tuned model reads
little more than the winner.
"""

from itertools import count

import numpy as np
import torch
from torch import Tensor

from briskgpt.engine.inference.batches import (
    Ids,
    NoCache,
    RaggedCache,
    batches,
    longest_ragged,
    places,
)
from briskgpt.engine.inference.decode import Decoder
from briskgpt.engine.inference.inference import Inference

CLOSE = 0.25  # in log-probability, which float16 moves by some 0.02 in GPT-2 and 0.07 in SmolLM2


def likeliest(decoder: Decoder, prompts: list[Ids], labels: list[Ids]) -> list[tuple[int, float]]:
    """For each prompt, the number of its likeliest label, and that label's probability."""
    room, ragged = decoder.context + 1 - max(map(len, labels)), longest_ragged(decoder)
    prompts = [prompt[-room:] for prompt in prompts]
    winners, scores, leads = _search(decoder.draft or decoder.model, ragged, prompts, labels)
    if decoder.draft and len(close := np.flatnonzero(~(leads > CLOSE))):  # an overflow gives NaN
        again = [prompts[i] for i in close]
        winners[close], scores[close], _ = _search(decoder.model, ragged, again, labels)
    return list(zip(winners.tolist(), np.exp(scores).tolist(), strict=True))


def _search(
    model: Inference, ragged: int, prompts: list[Ids], labels: list[Ids]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each prompt's winner, its log-probability, and the least by which it leads the others."""
    K, D = len(labels), max(map(len, labels))
    sizes = np.array([len(label) for label in labels])
    tokens = torch.tensor([ids + [0] * (D - len(ids)) for ids in labels], device=model.device).T
    # After d tokens, label k is at the node that is named for the first label to pass through it.
    node, firsts = np.full((K, D + 1), -1), dict[tuple[int, ...], int]()
    for k, d in zip(*places(sizes), strict=True):
        node[k, d] = firsts.setdefault(tuple(labels[k][:d]), k)
    through = np.stack([np.bincount(names + 1)[names + 1] * (names >= 0) for names in node.T], 1)
    fork = (through[:, None, :] >= through[:, :, None]).sum(2) - 1  # where its company next splits

    def log_probs(output: Tensor, depths: np.ndarray) -> np.ndarray:
        """(N, K): of the token that each label has at that depth."""
        wanted, heads = tokens[depths], model.heads(output)
        found = [x.log_softmax(-1, torch.float32).gather(1, wanted[at]) for at, x in heads]
        return torch.cat(found).cpu().numpy()

    lengths = np.array([len(prompt) for prompt in prompts]) + D + K // 32  # its bounds take room
    winners, (scores, leads) = np.zeros(len(prompts), dtype=int), np.zeros((2, len(prompts)))
    unpadded = ragged if ragged and model.has_varlen else 0
    for rows in batches(model, lengths, unpadded=unpadded):
        kind = RaggedCache if lengths[rows[0]] <= ragged else NoCache
        cache = kind(model, [prompts[i] for i in rows], D)
        bound = log_probs(cache.last, rows * 0)  # (B, K): the sum over the tokens counted so far
        counted, live = np.ones(bound.shape, dtype=int), np.arange(len(rows))
        for turn in count():
            sums, depths = bound[live], counted[live]
            best = np.where(depths == sizes, sums, -np.inf).max(1, keepdims=True)
            # The net widens, or a model that is unsure would take a turn for each branch.
            is_near = sums >= sums.max(1, keepdims=True) - turn**2 / 4
            asks, picks = np.nonzero(is_near & (sums > best))
            is_first = node[picks, depths[asks, picks]] == picks
            asks, picks = live[asks[is_first]], picks[is_first]
            if not len(live := np.unique(asks)):
                break
            for some in batches(model, lengths[rows[asks]], unpadded=unpadded):
                row, k = asks[some], picks[some]
                start = counted[row, k]
                stop = fork[k, start]
                output = cache.branch(row, [labels[i][:n] for i, n in zip(k, stop, strict=True)])
                line, column = places(stop)
                new = column + 1 >= start[line]
                line, depth = line[new], column[new] + 1
                at, label = np.nonzero(node.T[depth] == k[line, None])
                np.add.at(bound, (row[line[at]], label), log_probs(output[new], depth)[at, label])
                np.add.at(counted, (row[line[at]], label), 1)
        del cache
        whole = np.where(counted == sizes, bound, -np.inf)
        winners[rows], scores[rows] = whole.argmax(1), whole.max(1)
        bound[np.arange(len(rows)), winners[rows]] = -np.inf
        leads[rows] = scores[rows] - bound.max(1)
    return winners, scores, leads
