"""Logits of transformers' own BERTs, run in an environment that has PyTorch and transformers 4.

Usage: python reference_logits.py OUTPUT_FOLDER MODEL...

For model number N it writes N/inputs.npz, N/torch.npy and N/flax.npy, and FlaxBert's checkpoint
in N/msgpack. For a GPT-2 it writes N/gpt2.npz.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    FlaxBertForMaskedLM,
)
from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

SOURCES = ["You can get the grant if you keep bees. Can I get the grant?", "Where is the station?"]
SLOTS = ["do you [MASK] [MASK] ? [MASK] [MASK]", "[MASK] is [MASK] ."]


def write(folder, name):
    folder.mkdir(parents=True)
    inputs = dict(AutoTokenizer.from_pretrained(name)(SOURCES, SLOTS, padding=True))
    inputs = {key: np.array(value) for key, value in inputs.items()}
    np.savez(folder / "inputs.npz", **inputs)

    model, loading = AutoModelForMaskedLM.from_pretrained(name, output_loading_info=True)
    assert not loading["missing_keys"], loading
    with torch.no_grad():
        logits = model.eval()(**{key: torch.tensor(value) for key, value in inputs.items()}).logits
    np.save(folder / "torch.npy", logits.numpy())

    # Drawing random weights would take longer than all the rest. The converter needs only shapes.
    flax_model = FlaxBertForMaskedLM(model.config, _do_init=False)
    outline = SimpleNamespace(
        params=flax_model.params_shape_tree, base_model_prefix=flax_model.base_model_prefix
    )
    weights = {key: value for key, value in model.state_dict().items() if "decoder" not in key}
    params = convert_pytorch_state_dict_to_flax(weights, outline)
    np.save(folder / "flax.npy", np.asarray(flax_model(**inputs, params=params).logits))
    flax_model.save_pretrained(folder / "msgpack", params=params)


def write_gpt2(folder, name):
    folder.mkdir(parents=True)
    ids = AutoTokenizer.from_pretrained(name)(SOURCES[0])["input_ids"]
    model, loading = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    assert not loading["missing_keys"], loading
    with torch.no_grad():
        np.savez(folder / "gpt2.npz", ids=ids, logits=model.eval()(torch.tensor([ids])).logits[0])


if __name__ == "__main__":
    for number, name in enumerate(sys.argv[2:]):
        is_gpt2 = AutoConfig.from_pretrained(name).model_type == "gpt2"
        (write_gpt2 if is_gpt2 else write)(Path(sys.argv[1], str(number)), name)
