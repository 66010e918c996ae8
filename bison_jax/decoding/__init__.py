"""Generation: the strategies, the one while-loop, and the batching of requests."""
