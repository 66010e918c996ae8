"""A fine-tuned T5 or GPT-2 under CTranslate2, from texts to texts."""

import os
import tempfile
from pathlib import Path
from typing import Any

import ctranslate2
import transformers

from benchmarks.workload import Writing, Written, timed_writing

_DEVICE = "cuda" if ctranslate2.get_cuda_device_count() else "cpu"


def write(job: Writing, compute_type: str) -> Written:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.folder)
    is_t5 = transformers.AutoConfig.from_pretrained(job.folder).is_encoder_decoder
    model = _converted(job.folder, compute_type, is_t5)
    # It sorts the sources by length, and drops a finished one from its batch.
    controls = {"max_batch_size": job.batch_size or 32, "beam_size": 1}

    def work(sources: list[str]) -> list[str]:
        closed = sources if is_t5 else [source + tokenizer.eos_token for source in sources]
        tokens = list(map(tokenizer.convert_ids_to_tokens, tokenizer(closed).input_ids))
        if is_t5:
            found = model.translate_batch(tokens, max_decoding_length=job.longest, **controls)
            ids = [tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in found]
        else:
            found = model.generate_batch(
                tokens, max_length=job.longest, include_prompt_in_result=False, **controls
            )
            ids = [each.sequences_ids[0] for each in found]
        return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    work(job.sources[:1])
    return timed_writing(work, job)


def _converted(folder: Path, compute_type: str, is_t5: bool) -> Any:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with tempfile.TemporaryDirectory() as converted:
        converter = ctranslate2.converters.TransformersConverter(str(folder))
        converter.convert(converted, quantization=compute_type, force=True)
        runner = ctranslate2.Translator if is_t5 else ctranslate2.Generator
        return runner(converted, _DEVICE, compute_type=compute_type, intra_threads=cores)
