"""This package holds the encoders and their weights. It knows nothing of placeholders or texts."""
