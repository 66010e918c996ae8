"""Devices, hosts, storage and the log."""

VERSION = "0.1.0"
