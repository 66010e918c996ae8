"""The method of the paper: the sequence and its layouts, the placeholders and the loss."""
