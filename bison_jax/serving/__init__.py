"""A model behind HTTP, and its page. It needs the extra `serve`."""
