"""Serves a model over HTTP, with a page for the browser. It needs the extra `serve`."""
