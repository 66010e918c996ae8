"""BiSon, and the models that the paper compares it with (its section 4.3)."""

from bison_jax.kinds import bert_decoder, bison, encoder_decoder, gpt2, rnn
from bison_jax.kinds.base import Network

KINDS: dict[str, type[Network]] = {
    "bison": bison.Bison,
    "encoder_decoder": encoder_decoder.EncoderDecoder,
    "bert_decoder": bert_decoder.BertDecoder,
    "gpt2": gpt2.Gpt2,
    "rnn": rnn.Recurrent,
}
