"""A tagger is the usual way to get flat records from texts, and so a peer for them.

It tags the tokens of each key whose values mostly stand in the source. For each other key it picks
one of the values that training showed, or none.
"""

import collections
import json
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.peers import DEVICE, IGNORED_LABEL

_OUTSIDE = 0  # The tags 2k + 1 and 2k + 2 begin and continue a value of the k-th tagged key.
_Span = tuple[int, int]


class Tagger:
    batch_size = 16
    pilot_rates = (1e-4, 2e-4, 4e-4)

    def __init__(self, train: list[tuple[str, str]], name: str = "intfloat/e5-small-v2") -> None:
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        encoder: Any = transformers.AutoModel.from_pretrained(name)
        are_copied: dict[str, list[bool]] = collections.defaultdict(list)
        values: dict[str, set[str]] = collections.defaultdict(set)
        for source, target in train:
            for key, value in json.loads(target).items():
                are_copied[key] += [text in source for text in _texts(value)]
                values[key].add(json.dumps(value))
        self._tagged = [key for key, copied in are_copied.items() if 2 * sum(copied) > len(copied)]
        self._choices = {
            key: ["", *sorted(values[key])] for key in values if key not in self._tagged
        }

        width = encoder.config.hidden_size
        choosers = [torch.nn.Linear(width, len(choices)) for choices in self._choices.values()]
        parts = {
            "encoder": encoder,
            "tags": torch.nn.Linear(width, 1 + 2 * len(self._tagged)),
            "choosers": torch.nn.ModuleList(choosers),
        }
        self.model: Any = torch.nn.ModuleDict(parts).to(DEVICE)

    def loss(self, pairs: list[tuple[str, str]]) -> torch.Tensor:
        spans, tag_logits, choice_logits = self._run([source for source, _ in pairs])
        records = [json.loads(target) for _, target in pairs]
        tags = [
            self._tags_of(source, record, token_spans)
            for (source, _), record, token_spans in zip(pairs, records, spans, strict=True)
        ]
        loss = cross_entropy(tag_logits.transpose(1, 2), torch.tensor(tags, device=DEVICE))
        for (key, choices), logits in zip(self._choices.items(), choice_logits, strict=True):
            chosen = [json.dumps(record[key]) if key in record else "" for record in records]
            labels = [choices.index(text) if text in choices else 0 for text in chosen]
            loss += cross_entropy(logits, torch.tensor(labels, device=DEVICE))
        return loss

    @torch.no_grad()
    def generate(self, sources: list[str], **_: Any) -> list[str]:
        spans, tag_logits, choice_logits = self._run(sources)
        outputs = []
        for row, source in enumerate(sources):
            record = self._tagged_values(source, tag_logits[row].argmax(1).tolist(), spans[row])
            for (key, choices), logits in zip(self._choices.items(), choice_logits, strict=True):
                if choice := choices[int(logits[row].argmax())]:
                    record[key] = json.loads(choice)
            outputs.append(json.dumps(record))
        return outputs

    def _run(self, sources: list[str]) -> tuple[list[list[_Span]], Any, list[Any]]:
        inputs = self.tokenizer(
            sources, padding=True, return_offsets_mapping=True, return_tensors="pt"
        )
        spans = inputs.pop("offset_mapping").tolist()
        states = self.model.encoder(**inputs.to(DEVICE)).last_hidden_state
        # The states of this encoder are small, so plain logits would grow too slowly.
        states = 4 * states
        return (
            spans,
            self.model.tags(states),
            [choose(states[:, 0]) for choose in self.model.choosers],
        )

    def _tags_of(self, source: str, record: dict[str, Any], spans: list[_Span]) -> list[int]:
        tags = [_OUTSIDE if end > start else IGNORED_LABEL for start, end in spans]
        for number, key in enumerate(self._tagged):
            for text in _texts(record.get(key, [])):
                # A whole word is preferred to the same letters within another.
                start = f" {source} ".find(f" {text} ")
                start = source.find(text) if start < 0 else start
                inside = [
                    index
                    for index, (first, last) in enumerate(spans)
                    if 0 <= start <= first < last <= start + len(text)
                ]
                for index in inside:
                    tags[index] = 2 * number + (1 if index == inside[0] else 2)
        return tags

    def _tagged_values(self, source: str, tags: list[int], spans: list[_Span]) -> dict[str, Any]:
        found: dict[str, list[list[int]]] = collections.defaultdict(list)
        previous = None
        for tag, (start, end) in zip(tags, spans, strict=True):
            key = self._tagged[(tag - 1) // 2] if tag != _OUTSIDE and end > start else None
            if key and key == previous and tag % 2 == 0:
                found[key][-1][1] = end
            elif key:
                found[key].append([start, end])
            previous = key
        texts = {key: [source[start:end] for start, end in runs] for key, runs in found.items()}
        return {key: values[0] if len(values) == 1 else values for key, values in texts.items()}


def _texts(value: Any) -> list[str]:
    return [str(member) for member in value] if isinstance(value, list) else [str(value)]
