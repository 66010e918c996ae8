"""The method of the paper: the sequence, the placeholder strategies and the loss."""
