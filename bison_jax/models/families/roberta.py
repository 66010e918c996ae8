"""RoBERTa, XLM-R and CamemBERT are BERT, with positions that begin after the padding's id."""

from dataclasses import replace

from bison_jax.models.families import bert
from bison_jax.models.families.base import Description
from bison_jax.models.layers import TransformerConfig


def _read_config(description: Description) -> TransformerConfig:
    config = bert.BERT.read_config(description)
    first_position = description.get("pad_token_id", 1) + 1
    usable_positions = config.positions - first_position
    return replace(config, first_position=first_position, positions=usable_positions)


ROBERTA = replace(
    bert.BERT,
    title="RoBERTa",
    example="FacebookAI/roberta-base",
    read_config=_read_config,
    naming=bert.naming(
        body="roberta",
        transform="lm_head.dense",
        norm="lm_head.layer_norm",
        bias="lm_head",
        decoder="lm_head.decoder",
    ),
    model_class="RobertaForMaskedLM",
    tokenizer_class="RobertaTokenizer",
)
XLM_ROBERTA = replace(
    ROBERTA,
    title="XLM-R",
    example="FacebookAI/xlm-roberta-base",
    model_class="XLMRobertaForMaskedLM",
    tokenizer_class="XLMRobertaTokenizer",
)
CAMEMBERT = replace(
    ROBERTA,
    title="CamemBERT",
    example="almanach/camembert-base",
    model_class="CamembertForMaskedLM",
    tokenizer_class="CamembertTokenizer",
)
