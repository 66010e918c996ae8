"""T5 and GPT-2, fine-tuned on PyTorch until the time is up."""

import functools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.peers import DEVICE
from benchmarks.workload import Contest, Entry, Writing, Written, timed_writing

_Pairs = list[tuple[str, str]]
_POOL = 50  # batches that are sorted by length together, so that little is padding
_GENERATION_BATCH = 32
_PILOT_SECONDS = 60
_NO_LOSS = -100


class _T5:
    batch_size, rates = 16, (3e-4, 1e-3, 3e-3)

    def __init__(self, name: str | Path = "google-t5/t5-small") -> None:
        self.model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(DEVICE)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def _encode(self, texts: list[str]) -> Any:
        return self.tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)

    def loss(self, pairs: _Pairs) -> torch.Tensor:
        sources, targets = (self._encode(list(texts)) for texts in zip(*pairs, strict=True))
        labels = targets.input_ids.masked_fill(targets.attention_mask == 0, _NO_LOSS)
        return self.model(**sources, labels=labels).loss

    def generate(self, sources: list[str], **controls: Any) -> list[str]:
        ids = self.model.generate(**self._encode(sources), **controls)
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)


class _Gpt2:
    batch_size, rates = 8, (7e-5, 2e-4, 6e-4)

    def __init__(self, name: str | Path = "openai-community/gpt2") -> None:
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.end = self.tokenizer.eos_token

    def _encode(self, texts: list[str], side: str) -> Any:
        inputs = self.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        return inputs.to(DEVICE)

    def loss(self, pairs: _Pairs) -> torch.Tensor:
        """The vocabulary head runs on the target alone."""
        texts = [f"{source}{self.end} {target}{self.end}" for source, target in pairs]
        inputs = self._encode(texts, "right")
        ids, is_real = inputs.input_ids, inputs.attention_mask > 0
        is_past_source = (ids == self.tokenizer.eos_token_id).cumsum(1) > 0
        predicts_target = is_past_source[:, :-1] & is_real[:, 1:]
        states = self.model.transformer(**inputs, use_cache=False).last_hidden_state[:, :-1]
        logits = self.model.lm_head(states[predicts_target])
        return cross_entropy(logits, ids[:, 1:][predicts_target])

    def generate(self, sources: list[str], **controls: Any) -> list[str]:
        inputs = self._encode([source + self.end for source in sources], "left")
        ids = self.model.generate(**inputs, **controls, pad_token_id=self.tokenizer.eos_token_id)
        written = ids[:, inputs.input_ids.shape[1] :]
        return self.tokenizer.batch_decode(written, skip_special_tokens=True)


_Peer = _T5 | _Gpt2
_PEERS: dict[str, type[_Peer]] = {"t5-small": _T5, "gpt2": _Gpt2}


def best_rate(name: str, contest: Contest) -> float:
    """The learning rate with the lowest dev loss after a short run, which is thrown away."""

    def dev_loss(rate: float) -> float:
        peer = _PEERS[name]()
        _train(peer, contest.train, rate, _PILOT_SECONDS)
        size = peer.batch_size
        with torch.no_grad():
            batches = (contest.dev[i : i + size] for i in range(0, len(contest.dev), size))
            loss = statistics.mean(peer.loss(pairs).item() for pairs in batches)
        print(f"{name} at a rate of {rate:g}: dev loss {loss:.3f}", flush=True)
        return loss

    return min(_PEERS[name].rates, key=dev_loss)


def compete(name: str, contest: Contest, rate: float, seconds: float, keep: Path) -> Entry:
    peer = _PEERS[name]()
    start = time.perf_counter()
    seen = _train(peer, contest.train, rate, seconds)
    training = time.perf_counter() - start
    peer.model.save_pretrained(keep)
    peer.tokenizer.save_pretrained(keep)

    source_lengths = np.array([len(source) for source, _ in contest.train])
    target_lengths = np.array([len(peer.tokenizer.encode(target)) for _, target in contest.train])
    controls = {"do_sample": False}
    by_length = sorted(contest.sources, key=len)
    outputs: dict[str, str] = {}
    for first in range(0, len(by_length), _GENERATION_BATCH):
        sources = by_length[first : first + _GENERATION_BATCH]
        # One output that loops holds up its batch, so none may outgrow all comparable targets.
        longest = target_lengths[
            source_lengths <= max(len(sources[-1]), source_lengths.min())
        ].max()
        texts = peer.generate(sources, max_new_tokens=int(longest) + 1, **controls)
        outputs.update(zip(sources, texts, strict=True))
    texts = [outputs[source].strip() for source in contest.sources]
    return Entry(texts, seen, training, rate)


def write(job: Writing) -> Written:
    is_t5 = transformers.AutoConfig.from_pretrained(job.folder).is_encoder_decoder
    peer = (_T5 if is_t5 else _Gpt2)(job.folder)
    work = functools.partial(peer.generate, max_new_tokens=job.longest, do_sample=False)
    work(job.sources[:1])
    return timed_writing(work, job)


def _train(peer: _Peer, train: _Pairs, rate: float, seconds: float) -> int:
    """AdamW under BiSon's schedule, by the clock: up for a tenth of the time, then down to zero.

    Gives the number of examples seen.
    """
    torch.manual_seed(0)
    model = peer.model.train()
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
    batches, seen, start = _batches(train, peer.batch_size), 0, time.perf_counter()
    while (spent := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(spent / 0.1, (1 - spent) / 0.9)
        peer.loss(pairs := next(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seen += len(pairs)
    model.eval()
    return seen


def _batches(pairs: _Pairs, size: int) -> Iterator[_Pairs]:
    random = np.random.default_rng(0)
    while True:
        order = random.permutation(len(pairs))
        for start in range(0, len(order), _POOL * size):
            pool = [pairs[index] for index in order[start : start + _POOL * size]]
            pool.sort(key=lambda pair: len(pair[0]) + len(pair[1]))
            for first in random.permutation(np.arange(0, len(pool), size)):
                yield pool[first : first + size]
