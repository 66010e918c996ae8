"""Each family of encoders has a module here, with its config, its layers and its tensor names."""

from bison_jax.models.families import bert, distilbert, electra, modernbert, roberta

FAMILIES = {  # by the model_type of config.json
    "bert": bert.BERT,
    "distilbert": distilbert.DISTILBERT,
    "electra": electra.ELECTRA,
    "camembert": roberta.CAMEMBERT,
    "roberta": roberta.ROBERTA,
    "xlm-roberta": roberta.XLM_ROBERTA,
    "modernbert": modernbert.MODERNBERT,
}
