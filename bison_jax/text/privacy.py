"""This module holds the rule that keeps rare text out of the files that a model is saved with.

Beside its weights, a model has tables that are taken from the training rows, such as its phrases,
its spellings and the keys of its JSON. Anyone who has the files can read them. What only one or two
rows hold may be a secret, like a password or a card number. So such a table takes only what at
least `MIN_ROWS_TO_SAVE` rows hold. Rows are counted, and not occurrences: one row may repeat a
secret many times.

The rule does not cover the weights, which can learn any row by heart.
"""

MIN_ROWS_TO_SAVE = 3
