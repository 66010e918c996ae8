"""Trains the same encoder on PyTorch, with batches of the same lengths.

The peer has the easier job. It pads only to a batch's longest text, and has no pointer, no hints
and no head for forms. Its tokens are random, since only their number bears on the time.
"""

import time
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from benchmarks.peers import DEVICE
from benchmarks.workload import StepJob
from bison_jax.runtime import allocator

_DROPOUT = 0.1
_WARM_UP_STEPS = 3


class _OneStream(torch.nn.Module):
    """The source goes through all layers, and the slots through the top ones."""

    def __init__(self, job: StepJob) -> None:
        super().__init__()
        encoder: Any = transformers.AutoModel.from_pretrained(job.encoder)
        width = encoder.config.hidden_size
        self.job = job
        self.head_count = encoder.config.num_attention_heads
        self.embeddings = encoder.embeddings
        self.embeddings.word_embeddings = torch.nn.Embedding(job.table_rows, width)
        self.layers = encoder.encoder.layer[: job.layers]
        self.head = torch.nn.Linear(width, job.head_size)

    def forward(self, lengths: np.ndarray) -> torch.Tensor:
        """Returns the loss of a batch whose sources and targets have these lengths [2, rows]."""
        is_source, is_slot = (_is_real(side[side > 0]) for side in lengths)
        source_width = is_source.shape[1]
        states = self._embedded(is_source)
        mask = is_source[:, None, None]
        for index, layer in enumerate(self.layers):
            if index == self.job.layers - self.job.slot_layers:
                states = torch.cat([states, self._embedded(is_slot)], dim=1)
                places = torch.arange(states.shape[1], device=DEVICE)
                may_attend = (places < source_width) | (places <= places[:, None])
                mask = torch.cat([is_source, is_slot], dim=1)[:, None, None] & may_attend
            states = self._layer(layer, states, mask)
        logits = self.head(states[:, source_width:][is_slot]).float()
        return cross_entropy(
            logits, torch.randint(self.job.head_size, (len(logits),), device=DEVICE)
        )

    def _embedded(self, is_real: torch.Tensor) -> torch.Tensor:
        return self.embeddings(torch.randint(self.job.table_rows, is_real.shape, device=DEVICE))

    def _layer(self, layer: Any, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        attention = layer.attention.self
        queries, keys, values = (
            project(states).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for project in (attention.query, attention.key, attention.value)
        )
        attended = scaled_dot_product_attention(queries, keys, values, mask, _DROPOUT)
        states = layer.attention.output(attended.transpose(1, 2).flatten(2), states)
        return layer.output(layer.intermediate(states), states)


def _is_real(lengths: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.arange(lengths.max()) < lengths[:, None], device=DEVICE)


def examples_per_second(job: StepJob, dtype: str) -> float:
    allocator.keep_freed_memory()  # as our own training does
    model = _OneStream(job).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def take_step(lengths: np.ndarray) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(lengths)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # It waits for the device.

    for lengths in job.lengths[:_WARM_UP_STEPS]:
        take_step(lengths)
    start = time.perf_counter()
    for lengths in job.lengths:
        take_step(lengths)
    seconds = time.perf_counter() - start
    return sum(int((lengths[0] > 0).sum()) for lengths in job.lengths) / seconds
