"""The shapes in the annotations are true: jaxtyping checks each call in a real run."""

from support import as_in_the_paper, python, train_arguments

CHECKED_RUN = """
import functools, inspect, jax, jax.numpy as jnp, jaxtyping

def checked(function):
    signature = inspect.signature(function)

    def check(value, kind):
        is_stated = type(kind) is type(jaxtyping.AbstractArray) and isinstance(value, jax.Array)
        if is_stated and not isinstance(value, kind):
            raise TypeError(f"{jax.typeof(value)} is no {kind}")
        return value

    @functools.wraps(function)
    def call(*arguments, **named):
        bound = signature.bind(*arguments, **named)
        for name, value in bound.arguments.items():
            check(value, signature.parameters[name].annotation)
        return check(function(*arguments, **named), signature.return_annotation)

    return call

with jaxtyping.install_import_hook(
    [f"bison_jax.{name}" for name in ("method", "decoding", "models.masked_lm", "models.layers")],
    "__main__.checked",
):
    import bison_jax.training.run
    from bison_jax import commands
    from bison_jax.method.passes import by_token

for arguments in RUNS:
    assert commands.main(["train", *arguments]) == 0
    workdir = arguments[arguments.index("--workdir") + 1]
    model = bison_jax.load(workdir)
    model.generate(["a b"], template="b _", beams=2, no_repeat_ngram=2)
    model.generate(["a b"], top_k=2)
    model.logits(["a b"], [[None, 1]])
try:
    by_token(jnp.zeros((2, 3)), jnp.zeros(4, int), 9)
except jaxtyping.TypeCheckError:
    print("A wrong shape is caught.")
"""


def test_training_and_generation_have_the_shapes_that_they_state(config, tmp_path):
    config.train.steps = 1
    config.data.eval_limit = 0
    runs = [train_arguments(as_in_the_paper(config), tmp_path / "paper")]
    config.model.decisions = "a"
    runs.append(train_arguments(config, tmp_path / "default"))
    run = python("-c", f"RUNS = {runs}\n{CHECKED_RUN}")
    assert run.stdout.endswith("A wrong shape is caught.\n"), run.stderr[-3000:]
