"""Times a fine-tuned T5 or GPT-2 under CTranslate2, from texts to texts."""

import os
import tempfile
from pathlib import Path
from typing import Any

import ctranslate2
import transformers

from benchmarks.workload import WritingJob, WritingResult, timed_writing

_DEVICE = "cuda" if ctranslate2.get_cuda_device_count() else "cpu"
_DEFAULT_BATCH_SIZE = 32


def write(job: WritingJob, compute_type: str) -> WritingResult:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job.folder)
    is_t5 = transformers.AutoConfig.from_pretrained(job.folder).is_encoder_decoder
    model = _convert(job.folder, compute_type, is_t5)
    # CTranslate2 sorts the sources by length, and drops a finished one from its batch.
    controls = {"max_batch_size": job.batch_size or _DEFAULT_BATCH_SIZE, "beam_size": 1}

    def tokenize(texts: list[str]) -> list[list[str]]:
        return [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]

    def t5_output_ids(sources: list[str]) -> list[list[int]]:
        results = model.translate_batch(
            tokenize(sources), max_decoding_length=job.max_output_tokens, **controls
        )
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    def gpt2_output_ids(sources: list[str]) -> list[list[int]]:
        prompts = tokenize([source + tokenizer.eos_token for source in sources])
        results = model.generate_batch(
            prompts, max_length=job.max_output_tokens, include_prompt_in_result=False, **controls
        )
        return [result.sequences_ids[0] for result in results]

    def generate(sources: list[str]) -> list[str]:
        ids = t5_output_ids(sources) if is_t5 else gpt2_output_ids(sources)
        return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    generate(job.sources[:1])  # to warm up
    return timed_writing(generate, job)


def _convert(folder: Path, compute_type: str, is_t5: bool) -> Any:
    """Converts a model of transformers, and loads it to run on all cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with tempfile.TemporaryDirectory() as converted:
        converter = ctranslate2.converters.TransformersConverter(str(folder))
        converter.convert(converted, quantization=compute_type, force=True)
        model_class = ctranslate2.Translator if is_t5 else ctranslate2.Generator
        return model_class(converted, _DEVICE, compute_type=compute_type, intra_threads=cores)
