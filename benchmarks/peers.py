"""Defines the contenders on PyTorch and transformers, which are all held to the gold lengths.

The plain peer pads every example to the limit, as the published code does. The tuned peer has no
padding, refills its batch, and runs the last layer only where it is needed.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy, linear, scaled_dot_product_attention

from benchmarks.workload import Measurement, Pair, TimingJob, batch_size, fastest, limits
from bison_jax.runtime import allocator

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IGNORED_LABEL = -100  # PyTorch's cross entropy skips a position with this label.

_ON_GPU = DEVICE.type == "cuda"
_PRODUCT_DTYPE = torch.bfloat16 if _ON_GPU else torch.float32
_PRODUCT_REPEATS = 30
_PEAK_MATRIX_SIZE = 8192 if _ON_GPU else 2048
_TUNED_GENERATION_ROWS = 32 if _ON_GPU else 4
_TRAINING_TOKENS_PER_PASS = 8192 if _ON_GPU else 2048
_GPT2 = "openai-community/gpt2"
# The paper draws the share of a target that is hidden from a Gaussian.
_HIDDEN_SHARE_MEAN = 0.5
_HIDDEN_SHARE_STD = 0.6


class _Bert:
    """Runs transformers' masked language model on sources and their slots.

    In its methods, `slots` has the tokens of each pair's first slots. The other slots are covered.
    """

    def __init__(self, job: TimingJob) -> None:
        name = job.config.model.name
        self.model: Any = transformers.AutoModelForMaskedLM.from_pretrained(name).to(DEVICE)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        self.mask_id = tokenizer.mask_token_id
        # [SEP] is banned too, since an output ends when it has the gold length.
        self._banned_ids = [
            tokenizer.mask_token_id,
            tokenizer.sep_token_id,
            tokenizer.pad_token_id,
            tokenizer.cls_token_id,
        ]
        source_limit, self.slot_count = limits(job.config)
        self.padded_length = source_limit + self.slot_count

    def padded_logits(self, pairs: list[Pair], slots: list[list[int]]) -> torch.Tensor:
        """Returns [rows, padded length, V] logits, as the published code computes them."""
        shape = (len(pairs), self.padded_length)
        ids = torch.zeros(shape, dtype=torch.long)
        segments = torch.zeros(shape, dtype=torch.long)
        attention_mask = torch.zeros(shape, dtype=torch.long)
        for row, pair in enumerate(pairs):
            sequence = self._sequence(pair, slots[row])
            ids[row, : len(sequence)] = torch.tensor(sequence)
            segments[row, len(pair.source) : len(sequence)] = 1
            attention_mask[row, : len(sequence)] = 1
        return self.model(
            input_ids=ids.to(DEVICE),
            token_type_ids=segments.to(DEVICE),
            attention_mask=attention_mask.to(DEVICE),
        ).logits

    def packed_logits(
        self, pairs: list[Pair], slots: list[list[int]], read_slots: list[range]
    ) -> torch.Tensor:
        """Returns [slots read, V] logits. The last layer and the head run only at those slots."""
        # 1. Put all sequences end to end in one row, without any padding.
        sequences = [self._sequence(pair, row) for pair, row in zip(pairs, slots, strict=True)]
        lengths = [len(sequence) for sequence in sequences]
        ids = np.concatenate(sequences)
        positions = np.concatenate([np.arange(length) for length in lengths])
        segments = positions >= np.repeat([len(pair.source) for pair in pairs], lengths)

        # 2. Find the slots that are read in that row.
        first_slot_indices = np.cumsum(lengths) - self.slot_count
        read_indices = []
        for first_index, row_slots in zip(first_slot_indices, read_slots, strict=True):
            read_indices += [int(first_index) + slot for slot in row_slots]
        read_counts = [len(row_slots) for row_slots in read_slots]

        # 3. Run the encoder.
        states = self.model.bert.embeddings(_as_row(ids), _as_row(segments), _as_row(positions))[0]
        *layers, last_layer = self.model.bert.encoder.layer
        for layer in layers:
            states = _packed_layer(layer, states, lengths, states, lengths)
        read_states = _packed_layer(last_layer, states[read_indices], read_counts, states, lengths)
        return self.model.cls(read_states)

    def best_tokens(self, logits: torch.Tensor) -> Any:
        logits[..., self._banned_ids] = -torch.inf
        return logits.argmax(dim=-1).tolist()

    def _sequence(self, pair: Pair, slots: Sequence[int]) -> list[int]:
        placeholders = [self.mask_id] * (self.slot_count - len(slots))
        return [*pair.source, *slots, *placeholders]


def _as_row(values: np.ndarray) -> torch.Tensor:
    """Returns the integers as a batch of one row, on the device."""
    return torch.tensor(values, dtype=torch.long, device=DEVICE)[None]


def _packed_layer(
    layer: Any,
    states: torch.Tensor,  # [tokens, width], at which the layer's output is wanted
    counts: list[int],  # how many of those tokens each example has
    context: torch.Tensor,  # [tokens, width], which they attend to
    context_counts: list[int],
) -> torch.Tensor:
    """Runs transformers' own modules on all tokens at once, and attention an example at a time."""
    attention = layer.attention.self

    def split_heads(tokens: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Returns a [1, heads, tokens, head width] tensor for each example."""
        examples = tokens.unflatten(1, (attention.num_attention_heads, -1)).split(sizes)
        return [example.transpose(0, 1)[None] for example in examples]

    queries = split_heads(attention.query(states), counts)
    keys = split_heads(attention.key(context), context_counts)
    values = split_heads(attention.value(context), context_counts)
    dropout = attention.dropout.p if layer.training else 0.0
    attended = [
        scaled_dot_product_attention(query, key, value, dropout_p=dropout)[0].transpose(0, 1)
        for query, key, value in zip(queries, keys, values, strict=True)
    ]
    states = layer.attention.output(torch.cat(attended).flatten(1), states)
    return layer.output(layer.intermediate(states), states)


def generate_plain(job: TimingJob) -> Measurement:
    bert = _Bert(job)

    def generate_one(pair: Pair) -> list[int]:
        tokens: list[int] = []
        for slot in range(len(pair.target)):
            logits = bert.padded_logits([pair], [tokens])
            tokens.append(bert.best_tokens(logits[0, len(pair.source) + slot]))
        return tokens[:-1]  # The last step stands for writing [SEP].

    with torch.inference_mode():
        return _measure(lambda pairs: [generate_one(pair) for pair in pairs], job)


def generate_tuned(job: TimingJob) -> Measurement:
    bert = _Bert(job)

    def generate(pairs: list[Pair]) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in pairs]
        waiting = iter(range(len(pairs)))
        active = list(itertools.islice(waiting, _TUNED_GENERATION_ROWS))
        while active:
            slots = [outputs[index] for index in active]
            next_slots = [range(len(tokens), len(tokens) + 1) for tokens in slots]
            logits = bert.packed_logits([pairs[index] for index in active], slots, next_slots)
            for index, token in zip(active, bert.best_tokens(logits), strict=True):
                outputs[index].append(token)
            # Waiting examples take the places of the finished ones.
            active = [index for index in active if len(outputs[index]) < len(pairs[index].target)]
            active.extend(itertools.islice(waiting, _TUNED_GENERATION_ROWS - len(active)))
        return [tokens[:-1] for tokens in outputs]

    with torch.inference_mode(), _low_precision():
        return _measure(generate, job)


def generate_gpt2(job: TimingJob) -> Measurement:
    """Times `generate` with its cache, in batches of like source length, to the gold lengths."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(_GPT2).to(DEVICE)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_GPT2, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.truncation_side = "left"
    rows = job.batch_size or 1
    source_limit, _ = limits(job.config)

    def generate(pairs: list[Pair]) -> list[list[int]]:
        pairs = sorted(pairs, key=lambda pair: len(pair.source))
        for start in range(0, len(pairs), rows):
            batch = pairs[start : start + rows]
            texts = [pair.text for pair in batch]
            steps = max(len(pair.target) for pair in batch)
            inputs = tokenizer(
                texts, padding=True, truncation=True, max_length=source_limit, return_tensors="pt"
            )
            model.generate(
                **inputs.to(DEVICE),
                do_sample=False,
                min_new_tokens=steps,
                max_new_tokens=steps,
                pad_token_id=tokenizer.eos_token_id,
            )
        return []  # Its tokens cannot be compared with BERT's.

    with torch.inference_mode(), _low_precision():
        return _measure(generate, job)


def train_plain(job: TimingJob) -> Measurement:
    bert = _Bert(job)

    def summed_loss(pairs: list[Pair], slots: list[list[int]]) -> torch.Tensor:
        labels = torch.full((len(pairs), bert.padded_length), IGNORED_LABEL)
        for row, (_, source, target) in enumerate(pairs):
            labels[row, len(source) : len(source) + len(target)] = torch.tensor(target)
        logits = bert.padded_logits(pairs, slots).flatten(0, 1)
        return cross_entropy(logits, labels.flatten().to(DEVICE), reduction="sum")

    return _train(bert, job, summed_loss, lambda pair: bert.padded_length)


def train_tuned(job: TimingJob) -> Measurement:
    bert = _Bert(job)

    def summed_loss(pairs: list[Pair], slots: list[list[int]]) -> torch.Tensor:
        target_tokens = list(itertools.chain.from_iterable(pair.target for pair in pairs))
        labels = torch.tensor(target_tokens, device=DEVICE)
        target_slots = [range(len(pair.target)) for pair in pairs]
        with _low_precision():
            logits = bert.packed_logits(pairs, slots, target_slots)
        return cross_entropy(logits.float(), labels, reduction="sum")

    return _train(bert, job, summed_loss, lambda pair: len(pair.source) + bert.slot_count)


def _train(
    bert: _Bert,
    job: TimingJob,
    summed_loss: Callable[[list[Pair], list[list[int]]], torch.Tensor],
    sequence_length: Callable[[Pair], int],
) -> Measurement:
    """Times the paper's step: dropout, Gaussian placeholders, clipping and AdamW."""
    allocator.keep_freed_memory()  # as our own training does
    parameters = list(bert.model.train().parameters())
    rows = batch_size(job.config)
    assert job.config.train.learning_rate
    optimizer = torch.optim.AdamW(parameters, job.config.train.learning_rate, eps=1e-6, fused=True)
    random = np.random.default_rng(0)

    def with_placeholders(pair: Pair) -> list[int]:
        tokens = np.array(pair.target[:-1], int)
        hidden_share = np.clip(random.normal(_HIDDEN_SHARE_MEAN, _HIDDEN_SHARE_STD), 0, 1)
        hidden_count = round(len(tokens) * hidden_share)
        tokens[random.permutation(len(tokens))[:hidden_count]] = bert.mask_id
        return list(tokens.tolist())

    def take_step(batch: list[Pair]) -> None:
        # The batch is dealt out to passes that fit in memory, each with at least one example.
        batch_tokens = sum(sequence_length(pair) for pair in batch)
        passes = min(math.ceil(batch_tokens / _TRAINING_TOKENS_PER_PASS), len(batch))
        target_tokens = sum(len(pair.target) for pair in batch)
        for first in range(passes):
            pairs = batch[first::passes]
            loss = summed_loss(pairs, [with_placeholders(pair) for pair in pairs])
            (loss / target_tokens).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def train(pairs: list[Pair]) -> list[list[int]]:
        for start in range(0, len(pairs), rows):
            take_step(pairs[start : start + rows])
        return []

    return _measure(train, job)


def peak() -> float:
    """Returns the FLOP/s of large matrix products."""
    size = _PEAK_MATRIX_SIZE
    matrix = torch.randn(size, size, device=DEVICE, dtype=_PRODUCT_DTYPE)
    # Reading one number waits for the device.
    seconds, _ = fastest(lambda: (matrix @ matrix)[0, 0].item(), _PRODUCT_REPEATS)
    return 2 * size**3 / seconds


def products(shapes: list[tuple[int, int]], tokens: int) -> float:
    """Returns the seconds that so many tokens take through a chain of bare [out, in] matrices."""

    def random_matrix(rows: int, columns: int) -> torch.Tensor:
        return torch.randn((rows, columns), device=DEVICE, dtype=_PRODUCT_DTYPE) * columns**-0.5

    _, width = shapes[0]
    states = random_matrix(tokens, width)
    matrices = [random_matrix(*shape) for shape in shapes]

    def run_chain() -> float:
        return functools.reduce(linear, matrices, states)[0, 0].item()

    seconds, _ = fastest(run_chain, _PRODUCT_REPEATS)
    return seconds


def _low_precision() -> contextlib.AbstractContextManager[Any]:
    """Returns a context that computes in bfloat16 where bison_jax would choose to."""
    if _ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", torch.bfloat16)
    return contextlib.nullcontext()


def _measure(work: Callable[[list[Pair]], list[list[int]]], job: TimingJob) -> Measurement:
    def work_and_wait(pairs: list[Pair]) -> list[list[int]]:
        outputs = work(pairs)
        if _ON_GPU:
            torch.cuda.synchronize()
        return outputs

    one_step_pair = job.pairs[0]._replace(target=job.pairs[0].target[-1:])
    work_and_wait([one_step_pair])  # to warm up
    seconds, outputs = fastest(lambda: work_and_wait(job.pairs), job.repeats)
    peak_bytes = torch.cuda.max_memory_allocated() if _ON_GPU else None
    return Measurement(seconds / len(job.pairs), outputs=outputs, peak_bytes=peak_bytes)
