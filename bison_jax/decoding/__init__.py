"""Generation: searches, their strategies and rules, and the one while-loop that runs them."""
