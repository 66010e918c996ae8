"""A trained model: opening it, generating with it, and looking into it."""
