"""The models that the paper compares with (its section 4.3). They share one causal decoder."""
