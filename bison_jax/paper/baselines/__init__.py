"""The models that the paper compares BiSon with (its section 4.3), each a `Network`."""
