"""From files to examples, and from token ids to batches. No JAX here."""
