"""Encoders and their weights. Nothing here knows of placeholders or files of text."""
