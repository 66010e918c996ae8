"""Fine-tunes T5, small decoders and a tagger on PyTorch until the time is up."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.peers import DEVICE, IGNORED_LABEL
from benchmarks.tagger import Tagger
from benchmarks.workload import Contest, Entry, WritingJob, WritingResult, timed_writing

_Pairs = list[tuple[str, str]]

_BATCHES_PER_POOL = 50  # A pool's pairs are sorted by length, so that little is padding.
_GENERATION_BATCH_SIZE = 32
_PILOT_SECONDS = 60
_WARM_UP_SHARE = 0.1
_MAX_EPOCHS = 40  # as for our own runs


class _T5:
    batch_size = 16
    pilot_rates = (3e-4, 1e-3, 3e-3)

    def __init__(self, name: str | Path = "google-t5/t5-small") -> None:
        self.model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).to(DEVICE)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def loss(self, pairs: _Pairs) -> torch.Tensor:
        sources = self._encode([source for source, _ in pairs])
        targets = self._encode([target for _, target in pairs])
        labels = targets.input_ids.masked_fill(targets.attention_mask == 0, IGNORED_LABEL)
        return self.model(**sources, labels=labels).loss

    def generate(self, sources: list[str], **controls: Any) -> list[str]:
        ids = self.model.generate(**self._encode(sources), **controls)
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)

    def _encode(self, texts: list[str]) -> Any:
        return self.tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)


class _Decoder:
    """Reads a pair as one text, in which the end-of-text token follows each of the two."""

    batch_size = 8
    pilot_rates = (7e-5, 2e-4, 6e-4)

    def __init__(self, name: str | Path = "openai-community/gpt2") -> None:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model = loaded.to(DEVICE)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self._end = self.tokenizer.eos_token

    def loss(self, pairs: _Pairs) -> torch.Tensor:
        texts = [f"{source}{self._end} {target}{self._end}" for source, target in pairs]
        inputs = self._encode(texts, padding_side="right")
        ids = inputs.input_ids
        is_real = inputs.attention_mask > 0
        is_past_source = (ids == self.tokenizer.eos_token_id).cumsum(1) > 0
        # Each position predicts the next token. The vocabulary head runs on the target alone.
        predicts_target = is_past_source[:, :-1] & is_real[:, 1:]
        states = self.model.base_model(**inputs, use_cache=False).last_hidden_state[:, :-1]
        logits = self.model.lm_head(states[predicts_target])
        return cross_entropy(logits, ids[:, 1:][predicts_target])

    def generate(self, sources: list[str], **controls: Any) -> list[str]:
        inputs = self._encode([source + self._end for source in sources], padding_side="left")
        ids = self.model.generate(**inputs, **controls, pad_token_id=self.tokenizer.eos_token_id)
        prompt_length = inputs.input_ids.shape[1]
        return self.tokenizer.batch_decode(ids[:, prompt_length:], skip_special_tokens=True)

    def _encode(self, texts: list[str], padding_side: str) -> Any:
        inputs = self.tokenizer(texts, padding=True, padding_side=padding_side, return_tensors="pt")
        return inputs.to(DEVICE)


_Peer = _T5 | _Decoder | Tagger
# Each makes a peer for the training pairs.
_PEERS: dict[str, Callable[[_Pairs], _Peer]] = {
    "t5-small": lambda _: _T5(),
    "gpt2": lambda _: _Decoder(),
    "SmolLM2": lambda _: _Decoder("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "tagger": Tagger,
}


def best_rate(name: str, contest: Contest) -> float:
    """Returns the learning rate with the lowest dev loss after a short pilot run."""

    def dev_loss(rate: float) -> float:
        peer = _PEERS[name](contest.train)
        _train(peer, contest.train, rate, _PILOT_SECONDS)
        losses = []
        with torch.no_grad():
            for start in range(0, len(contest.dev), peer.batch_size):
                batch = contest.dev[start : start + peer.batch_size]
                losses.append(peer.loss(batch).item())
        loss = statistics.mean(losses)
        print(f"{name} at a rate of {rate:g}: dev loss {loss:.3f}", flush=True)
        return loss

    return min(_PEERS[name](contest.train).pilot_rates, key=dev_loss)


def compete(name: str, contest: Contest, rate: float, seconds: float, folder: Path | None) -> Entry:
    """Trains a peer, saves it if there is a folder, and generates for the contest's sources."""
    peer = _PEERS[name](contest.train)
    start = time.perf_counter()
    examples_seen = _train(peer, contest.train, rate, seconds)
    training_seconds = time.perf_counter() - start
    if folder:
        peer.model.save_pretrained(folder)
        peer.tokenizer.save_pretrained(folder)
    return Entry(_generate_for(contest, peer), examples_seen, training_seconds, rate)


def write(job: WritingJob) -> WritingResult:
    is_t5 = transformers.AutoConfig.from_pretrained(job.folder).is_encoder_decoder
    peer = _T5(job.folder) if is_t5 else _Decoder(job.folder)
    generate = functools.partial(
        peer.generate, max_new_tokens=job.max_output_tokens, do_sample=False
    )
    generate(job.sources[:1])  # to warm up
    return timed_writing(generate, job)


def _generate_for(contest: Contest, peer: _Peer) -> list[str]:
    """Returns an output for each of the contest's sources, from batches of like length."""
    source_lengths = np.array([len(source) for source, _ in contest.train])
    target_lengths = np.array([len(peer.tokenizer.encode(target)) for _, target in contest.train])
    sorted_sources = sorted(contest.sources, key=len)

    output_by_source: dict[str, str] = {}
    for start in range(0, len(sorted_sources), _GENERATION_BATCH_SIZE):
        sources = sorted_sources[start : start + _GENERATION_BATCH_SIZE]
        # One output that loops holds up its batch. So none may outgrow the training targets of
        # all sources that are no longer than the batch's.
        max_source_length = max(len(sources[-1]), source_lengths.min())
        longest_target = int(target_lengths[source_lengths <= max_source_length].max())
        outputs = peer.generate(sources, max_new_tokens=longest_target + 1, do_sample=False)
        output_by_source.update(zip(sources, outputs, strict=True))
    return [output_by_source[source].strip() for source in contest.sources]


def _train(peer: _Peer, train: _Pairs, rate: float, seconds: float) -> int:
    """Trains with AdamW until the time or the epochs are up. Returns the examples seen.

    The rate follows BiSon's schedule by the clock: up for a tenth of the time, then down to zero.
    """
    torch.manual_seed(0)
    model = peer.model.train()
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=True)
    batches = _endless_batches(train, peer.batch_size)
    examples_seen = 0
    start = time.perf_counter()
    while True:
        share_of_epochs = examples_seen / (_MAX_EPOCHS * len(train))
        share_spent = max((time.perf_counter() - start) / seconds, share_of_epochs)
        if share_spent >= 1:
            break
        rising = share_spent / _WARM_UP_SHARE
        falling = (1 - share_spent) / (1 - _WARM_UP_SHARE)
        optimizer.param_groups[0]["lr"] = rate * min(rising, falling)

        batch = next(batches)
        peer.loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        examples_seen += len(batch)
    model.eval()
    return examples_seen


def _endless_batches(pairs: _Pairs, batch_size: int) -> Iterator[_Pairs]:
    """Yields batches of pairs of like length, in a random order, epoch after epoch."""
    random = np.random.default_rng(0)
    pool_size = _BATCHES_PER_POOL * batch_size
    while True:
        order = random.permutation(len(pairs))
        for pool_start in range(0, len(order), pool_size):
            pool = [pairs[index] for index in order[pool_start : pool_start + pool_size]]
            pool.sort(key=lambda pair: len(pair[0]) + len(pair[1]))
            for start in random.permutation(np.arange(0, len(pool), batch_size)):
                yield pool[start : start + batch_size]
