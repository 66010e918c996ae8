"""This folder has the method: the sequence and its layouts, the placeholders and the loss."""
