"""The contenders on PyTorch and transformers, all held to the gold lengths."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy, linear, scaled_dot_product_attention

from benchmarks.workload import Job, Measurement, Pair, batch_size, fastest, limits
from bison_jax.runtime import allocator

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_ON_GPU = DEVICE.type == "cuda"
_TUNED_ROWS = 32 if _ON_GPU else 4
_TUNED_TOKENS_A_PASS = 8192 if _ON_GPU else 2048
_GPT2 = "openai-community/gpt2"


class _Bert:
    def __init__(self, job: Job) -> None:
        name = job.config.model.name
        self.model: Any = transformers.AutoModelForMaskedLM.from_pretrained(name).to(DEVICE)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        self.mask, self.sep = tokenizer.mask_token_id, tokenizer.sep_token_id
        # [SEP] too: an output ends when it has the gold length.
        self.banned = [self.mask, self.sep, tokenizer.pad_token_id, tokenizer.cls_token_id]
        self.slot_count = limits(job.config)[1]
        self.padded_length = sum(limits(job.config))

    def sequence(self, pair: Pair, slots: Sequence[int]) -> list[int]:
        return [*pair.source, *slots, *[self.mask] * (self.slot_count - len(slots))]

    def padded_logits(self, pairs: list[Pair], slots: list[list[int]]) -> torch.Tensor:
        """The published way: one length for all, and logits at every position."""
        ids, segments, attended = torch.zeros((3, len(pairs), self.padded_length), dtype=torch.long)
        for row, pair in enumerate(pairs):
            sequence = self.sequence(pair, slots[row])
            ids[row, : len(sequence)] = torch.tensor(sequence)
            segments[row, len(pair.source) : len(sequence)] = 1
            attended[row, : len(sequence)] = 1
        inputs = {"input_ids": ids, "token_type_ids": segments, "attention_mask": attended}
        return self.model(**{name: x.to(DEVICE) for name, x in inputs.items()}).logits

    def packed_logits(
        self, pairs: list[Pair], slots: list[list[int]], read: list[range]
    ) -> torch.Tensor:
        """No padding at all, and the last layer and the head only at the slots in `read`."""
        sequences = [self.sequence(*row) for row in zip(pairs, slots, strict=True)]
        lengths = [len(sequence) for sequence in sequences]
        positions = np.concatenate([np.arange(length) for length in lengths])
        segments = positions >= np.repeat([len(pair.source) for pair in pairs], lengths)
        id_row, position_row, segment_row = (
            torch.tensor(x, dtype=torch.long, device=DEVICE)[None]
            for x in (np.concatenate(sequences), positions, segments)
        )
        first_slots = np.cumsum(lengths) - self.slot_count
        wanted = [
            int(first) + slot for first, row in zip(first_slots, read, strict=True) for slot in row
        ]

        x = self.model.bert.embeddings(id_row, segment_row, position_row)[0]
        *layers, last = self.model.bert.encoder.layer
        for layer in layers:
            x = _packed_layer(layer, x, lengths, x, lengths)
        return self.model.cls(_packed_layer(last, x[wanted], list(map(len, read)), x, lengths))

    def best_tokens(self, logits: torch.Tensor) -> Any:
        logits[..., self.banned] = -torch.inf
        return logits.argmax(dim=-1).tolist()


def _packed_layer(
    layer: Any, x: torch.Tensor, counts: list[int], context: torch.Tensor, lengths: list[int]
) -> torch.Tensor:
    """transformers' own modules on all tokens at once; attention an example at a time."""
    attention = layer.attention.self

    def heads(tokens: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        split = tokens.unflatten(1, (attention.num_attention_heads, -1)).split(sizes)
        return [part.transpose(0, 1)[None] for part in split]

    rate = attention.dropout.p if layer.training else 0.0
    mixed = [
        scaled_dot_product_attention(query, key, value, dropout_p=rate)[0].transpose(0, 1)
        for query, key, value in zip(
            heads(attention.query(x), counts),
            heads(attention.key(context), lengths),
            heads(attention.value(context), lengths),
            strict=True,
        )
    ]
    x = layer.attention.output(torch.cat(mixed).flatten(1), x)
    return layer.output(layer.intermediate(x), x)


def generate_plain(job: Job) -> Measurement:
    bert = _Bert(job)

    def one(pair: Pair) -> list[int]:
        tokens: list[int] = []
        for slot in range(len(pair.target)):
            logits = bert.padded_logits([pair], [tokens])
            tokens.append(bert.best_tokens(logits[0, len(pair.source) + slot]))
        return tokens[:-1]  # The last step writes [SEP].

    with torch.inference_mode():
        return _measure(lambda pairs: [one(pair) for pair in pairs], job)


def generate_tuned(job: Job) -> Measurement:
    bert = _Bert(job)

    def work(pairs: list[Pair]) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in pairs]
        waiting, rows = iter(range(len(pairs))), list[int]()
        while rows := rows + list(itertools.islice(waiting, _TUNED_ROWS - len(rows))):
            slots = [outputs[row] for row in rows]
            read = [range(len(tokens), len(tokens) + 1) for tokens in slots]
            logits = bert.packed_logits([pairs[row] for row in rows], slots, read)
            for tokens, token in zip(slots, bert.best_tokens(logits), strict=True):
                tokens.append(token)
            rows = [row for row in rows if len(outputs[row]) < len(pairs[row].target)]
        return [tokens[:-1] for tokens in outputs]

    with torch.inference_mode(), _low_precision():
        return _measure(work, job)


def generate_gpt2(job: Job) -> Measurement:
    """`generate` with its cache, in batches of like source length, each row to its gold length."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(_GPT2).to(DEVICE)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_GPT2, padding_side="left")
    tokenizer.pad_token, tokenizer.truncation_side = tokenizer.eos_token, "left"
    size, limit = job.batch_size or 1, limits(job.config)[0]

    def work(pairs: list[Pair]) -> list[list[int]]:
        pairs = sorted(pairs, key=lambda pair: len(pair.source))
        for start in range(0, len(pairs), size):
            batch = pairs[start : start + size]
            texts, steps = [pair.text for pair in batch], max(len(pair.target) for pair in batch)
            inputs = tokenizer(
                texts, padding=True, truncation=True, max_length=limit, return_tensors="pt"
            )
            model.generate(
                **inputs.to(DEVICE),
                do_sample=False,
                min_new_tokens=steps,
                max_new_tokens=steps,
                pad_token_id=tokenizer.eos_token_id,
            )
        return []

    with torch.inference_mode(), _low_precision():
        return _measure(work, job)


def train_plain(job: Job) -> Measurement:
    bert = _Bert(job)

    def summed_loss(pairs: list[Pair], slots: list[list[int]]) -> torch.Tensor:
        labels = torch.full((len(pairs), bert.padded_length), -100)
        for row, (_, source, target) in enumerate(pairs):
            labels[row, len(source) : len(source) + len(target)] = torch.tensor(target)
        logits = bert.padded_logits(pairs, slots).flatten(0, 1)
        return cross_entropy(logits, labels.flatten().to(DEVICE), reduction="sum")

    return _train(bert, job, summed_loss, lambda pair: bert.padded_length)


def train_tuned(job: Job) -> Measurement:
    bert = _Bert(job)

    def summed_loss(pairs: list[Pair], slots: list[list[int]]) -> torch.Tensor:
        labels = torch.tensor([token for pair in pairs for token in pair.target], device=DEVICE)
        with _low_precision():
            logits = bert.packed_logits(pairs, slots, [range(len(pair.target)) for pair in pairs])
        return cross_entropy(logits.float(), labels, reduction="sum")

    return _train(bert, job, summed_loss, lambda pair: len(pair.source) + bert.slot_count)


def _train(
    bert: _Bert,
    job: Job,
    summed_loss: Callable[[list[Pair], list[list[int]]], torch.Tensor],
    length: Callable[[Pair], int],
) -> Measurement:
    """The paper's step: dropout, Gaussian placeholders, clipping and AdamW, in passes that fit."""
    allocator.keep_freed_memory()  # as our own training does
    parameters, size = list(bert.model.train().parameters()), batch_size(job.config)
    assert job.config.train.learning_rate
    optimizer = torch.optim.AdamW(parameters, job.config.train.learning_rate, eps=1e-6, fused=True)
    random = np.random.default_rng(0)

    def with_placeholders(pair: Pair) -> list[int]:
        tokens = np.array(pair.target[:-1], int)
        hidden = round(len(tokens) * np.clip(random.normal(0.5, 0.6), 0, 1))
        tokens[random.permutation(len(tokens))[:hidden]] = bert.mask
        return list(tokens.tolist())

    def work(pairs: list[Pair]) -> list[list[int]]:
        for start in range(0, len(pairs), size):
            batch = pairs[start : start + size]
            passes = -(-sum(map(length, batch)) // _TUNED_TOKENS_A_PASS)
            for part in filter(None, (batch[first::passes] for first in range(passes))):
                loss = summed_loss(part, [with_placeholders(pair) for pair in part])
                (loss / sum(len(pair.target) for pair in batch)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return []

    return _measure(work, job)


def peak() -> float:
    """FLOP/s of large matrix products."""
    size = 8192 if _ON_GPU else 2048
    a = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if _ON_GPU else torch.float32)
    return 2 * size**3 / fastest(lambda: (a @ a)[0, 0].item(), repeats=30)[0]


def products(shapes: list[tuple[int, int]], tokens: int) -> float:
    """Seconds for a chain of bare matrix products."""
    dtype = torch.bfloat16 if _ON_GPU else torch.float32
    x, *matrices = (
        torch.randn(shape, device=DEVICE, dtype=dtype) * shape[1] ** -0.5
        for shape in [(tokens, shapes[0][1]), *shapes]
    )
    return fastest(lambda: functools.reduce(linear, matrices, x)[0, 0].item(), repeats=30)[0]


def _low_precision() -> Any:
    """bfloat16 where bison_jax would choose it."""
    use = _ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda", torch.bfloat16) if use else contextlib.nullcontext()


def _measure(work: Callable[[list[Pair]], list[list[int]]], job: Job) -> Measurement:
    def finished(pairs: list[Pair]) -> list[list[int]]:
        outputs = work(pairs)
        if _ON_GPU:
            torch.cuda.synchronize()
        return outputs

    finished([job.pairs[0]._replace(target=job.pairs[0].target[-1:])])  # to warm up
    seconds, outputs = fastest(lambda: finished(job.pairs), job.repeats)
    memory = torch.cuda.max_memory_allocated() if _ON_GPU else None
    return Measurement(seconds / len(job.pairs), outputs=outputs, peak_bytes=memory)
