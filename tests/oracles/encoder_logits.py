"""PyTorch's logits for any masked LM, run in an environment that has PyTorch and transformers.

Usage: python encoder_logits.py OUTPUT_FOLDER MODEL...

For model number N it writes N/logits.npz. A MODEL of the form random:FOLDER is built from that
folder's config.json, and saved in N/: whole, as a classifier, as a bare encoder, and by torch.save.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

KEPT_LOGITS = 5000
TEXT = "a b c. Wo ist der Bahnhof?  It's near Café Rouge, £20-25."


def save_other_forms(folder, model):
    model.base_model.save_pretrained(folder / "bare")
    AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(
        folder / "classifier"
    )
    model.save_pretrained(folder / "shards", safe_serialization=False, max_shard_size="40KB")
    # With transposed storages, and parameters in place of plain tensors.
    tensors = model.state_dict(keep_vars=True)
    tensors |= {name: x.t().contiguous().t() for name, x in tensors.items() if "layer" in name}
    for form in ("zip", "old"):
        (folder / form).mkdir()
        file = folder / form / "pytorch_model.bin"
        torch.save(tensors, file, _use_new_zipfile_serialization=form == "zip")


def write(folder, name):
    folder.mkdir(parents=True)
    tokenizer = AutoTokenizer.from_pretrained(name.removeprefix("random:"))
    if name.startswith("random:"):
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(name.removeprefix("random:"))
        model = AutoModelForMaskedLM.from_config(config)
        for weights in model.parameters():
            weights.data += 0.2 * torch.randn_like(weights)
        model.save_pretrained(folder)
        save_other_forms(folder, model)
        name = folder
    model, loading = AutoModelForMaskedLM.from_pretrained(name, output_loading_info=True)
    assert not loading["missing_keys"], loading
    model.config.reference_compile = False
    longest = min(model.config.max_position_embeddings - 6, 700)
    inputs = tokenizer(
        [TEXT * 100, TEXT], truncation=True, max_length=longest, padding=True, return_tensors="pt"
    )
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    ids[:, 3::7] = torch.where(mask[:, 3::7] > 0, tokenizer.mask_token_id, ids[:, 3::7])
    with torch.no_grad():
        logits = model.eval()(input_ids=ids, attention_mask=mask).logits[..., :KEPT_LOGITS]
    text_ids = tokenizer(TEXT, add_special_tokens=False)["input_ids"]
    np.savez(folder / "logits.npz", ids=ids, mask=mask, logits=logits, text=TEXT, text_ids=text_ids)


if __name__ == "__main__":
    for number, name in enumerate(sys.argv[2:]):
        write(Path(sys.argv[1], str(number)), name)
