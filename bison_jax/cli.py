from bison_jax.commands import main as main  # `bison-jax`
