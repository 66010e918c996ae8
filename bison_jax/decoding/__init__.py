"""This folder generates: it has the searches, their strategies and rules, and the one loop."""
