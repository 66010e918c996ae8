# Each target sets up what it needs. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
VENV := .venv
ORACLE := .venv-oracle
BIN := $(VENV)/bin
PORTABLE := bison_jax/exporting/portable

.PHONY: demo serve test slow-tests lint oracle libtpu bundlers oldest stacks colab-stack newest-stack benchmark

# A fifth of compiling goes on malloc and page faults. So glibc is told to keep freed memory, small
# blocks above all, and to ask for huge pages. Other C libraries ignore this.
MALLOC := glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=1073741824
MALLOC := $(MALLOC):glibc.malloc.top_pad=67108864:glibc.malloc.tcache_count=20000:glibc.malloc.hugetlb=1
# pip installs without bytecode, so Python must keep its own, or each process compiles JAX again.
FOR_TESTS := GLIBC_TUNABLES=$(MALLOC) PYTHONDONTWRITEBYTECODE=

demo: $(VENV)/.run
	$(BIN)/bison-jax train --config demo --summary

# Trains the demo's model, unless it is there already.
serve: $(VENV)/.serve
	$(BIN)/bison-jax train --config demo --summary
	$(BIN)/bison-jax serve --model runs/demo

test: $(VENV)/.test $(if $(shell command -v npm),node_modules)
	$(FOR_TESTS) $(BIN)/python -m pytest -n 2 --dist loadfile

slow-tests: $(VENV)/.test
	$(FOR_TESTS) $(BIN)/python -m pytest -n 2 -m slow $(ARGS)

lint: $(VENV)/.lint node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/eslint bison_jax

# What an exported folder needs in JavaScript, and its linter.
node_modules: $(PORTABLE)/package.json
	npm install --silent --prefix . --no-save --no-package-lock --ignore-scripts eslint@9 @eslint/js@9 \
		$$(node -p 'Object.entries(require("./$<").dependencies).map((x) => x.join("@")).join(" ")')
	touch $@

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# PyTorch and FlaxBert, for the parity tests. FlaxBert needs transformers 4, so they live apart.
oracle: $(ORACLE)/.ready

# The bundlers that an exported folder is tested with.
bundlers: .bundlers/node_modules

.bundlers/node_modules:
	npm install --silent --prefix .bundlers --no-package-lock --ignore-scripts esbuild vite@8 webpack@5

# The oldest Python and libraries that an exported folder names.
OLD_PYTHON ?= python3.10
oldest: .venv-oldest/.ready

.venv-oldest/.ready: $(PORTABLE)/requirements.txt
	$(OLD_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile $$(sed -nE 's/>=([0-9.]+).*/==\1.0/p' $<)
	touch $@

# The TPU compiler that suits the installed JAX, for the tests of `plan`. It lives apart, since
# JAX would load it in every process and look for a TPU.
libtpu: .libtpu

.libtpu: $(VENV)/.test
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ "$$($(BIN)/python -c \
		'from importlib.metadata import requires as r; print(next(x for x in r("jax") if "libtpu" in x).split(";")[0])')"

# The quick tests on Colab's libraries and on the newest, both of which need Python 3.13.
NEW_PYTHON ?= python3.13
QUICK := tests/test_method.py tests/test_tfds.py \
	tests/test_export.py::test_each_family_gives_the_same_codes_and_probabilities
BUSY := $(addprefix tests/test_busy_devices.py::test_a_,gpus_train_step_has_no_loop_and_the_same_losses \
	step_from_a_cache_tests_no_loop_but_its_own_and_turns_no_cache second_call_traces_nothing \
	step_that_was_compiled_ahead_is_not_traced_again)
stacks: colab-stack newest-stack

colab-stack: .venv-colab/.ready
	$(FOR_TESTS) .venv-colab/bin/python -m pytest -m '' tests/test_notebook.py $(BUSY) $(QUICK)

newest-stack: .venv-newest/.ready
	$(FOR_TESTS) .venv-newest/bin/python -m pytest tests/test_analysis.py tests/test_blocks.py \
		tests/test_own_data.py $(QUICK)

.venv-colab/.ready .venv-newest/.ready: .venv-%/.ready: pyproject.toml tests/stacks/%.txt
	$(NEW_PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --no-compile --editable '.[test]' --constraint tests/stacks/$*.txt
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "bison_jax needs Python 3.11 or later: make PYTHON=python3.11 ..."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.benchmark $(VENV)/.serve: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@

$(ORACLE)/.ready: tests/oracles/requirements.txt
	$(PYTHON) -m venv $(ORACLE)
	$(ORACLE)/bin/pip install --quiet --no-compile -r $<
	touch $@
