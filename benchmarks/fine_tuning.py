"""T5 and GPT-2, fine-tuned on PyTorch until the time is up, and decoded greedily."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.peers import DEVICE
from benchmarks.workload import Contest, Entry

_Pairs = list[tuple[str, str]]
_POOL = 50  # batches that are sorted by length together, so that little is padding
_GENERATION_BATCH, _MOST_TOKENS = 32, 80
_NO_LOSS = -100


def t5(contest: Contest) -> Entry:
    name = "google-t5/t5-small"
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(DEVICE)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def encode(texts: list[str]) -> Any:
        return tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)

    def loss(pairs: _Pairs) -> torch.Tensor:
        sources, targets = (encode(list(texts)) for texts in zip(*pairs, strict=True))
        labels = targets.input_ids.masked_fill(targets.attention_mask == 0, _NO_LOSS)
        return model(**sources, labels=labels).loss

    def generate(sources: list[str]) -> list[str]:
        ids = model.generate(**encode(sources), max_new_tokens=_MOST_TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return _compete(contest, model, loss, generate, batch_size=16, rate=1e-3)


def gpt2(contest: Contest) -> Entry:
    name = "openai-community/gpt2"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = end = tokenizer.eos_token

    def encode(texts: list[str], side: str) -> Any:
        return tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)

    def loss(pairs: _Pairs) -> torch.Tensor:
        """The vocabulary head runs on the target alone."""
        inputs = encode([f"{source}{end} {target}{end}" for source, target in pairs], "right")
        ids, is_real = inputs.input_ids, inputs.attention_mask > 0
        predicts_target = ((ids == tokenizer.eos_token_id).cumsum(1) > 0)[:, :-1] & is_real[:, 1:]
        states = model.transformer(**inputs, use_cache=False).last_hidden_state[:, :-1]
        return cross_entropy(model.lm_head(states[predicts_target]), ids[:, 1:][predicts_target])

    def generate(sources: list[str]) -> list[str]:
        inputs = encode([source + end for source in sources], "left")
        ids = model.generate(
            **inputs,
            max_new_tokens=_MOST_TOKENS,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        return tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return _compete(contest, model, loss, generate, batch_size=8, rate=2e-4)


def _compete(
    contest: Contest,
    model: Any,
    loss: Callable[[_Pairs], torch.Tensor],
    generate: Callable[[list[str]], list[str]],
    batch_size: int,
    rate: float,
) -> Entry:
    """AdamW under BiSon's schedule, by the clock: up for a tenth of the time, then down to zero."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=0.01, fused=True)
    batches, seen, start = _batches(contest.train, batch_size), 0, time.perf_counter()
    while (spent := (time.perf_counter() - start) / contest.seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(spent / 0.1, (1 - spent) / 0.9)
        loss(pairs := next(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seen += len(pairs)
    training = time.perf_counter() - start

    model.eval()
    by_length, start = sorted(contest.sources, key=len), time.perf_counter()
    outputs: dict[str, str] = {}
    for first in range(0, len(by_length), _GENERATION_BATCH):
        sources = by_length[first : first + _GENERATION_BATCH]
        outputs.update(zip(sources, generate(sources), strict=True))
    texts = [outputs[source].strip() for source in contest.sources]
    return Entry(texts, seen, training, time.perf_counter() - start)


def _batches(pairs: _Pairs, size: int) -> Iterator[_Pairs]:
    random = np.random.default_rng(0)
    while True:
        order = random.permutation(len(pairs))
        for start in range(0, len(order), _POOL * size):
            pool = [pairs[index] for index in order[start : start + _POOL * size]]
            pool.sort(key=lambda pair: len(pair[0]) + len(pair[1]))
            for first in random.permutation(np.arange(0, len(pool), size)):
                yield pool[first : first + size]
