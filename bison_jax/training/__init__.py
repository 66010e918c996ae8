"""This package trains a model. Start reading at `train` in run.py."""
