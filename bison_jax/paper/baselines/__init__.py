"""These are the models that the paper compares BiSon with (section 4.3). Each is a `Network`."""
