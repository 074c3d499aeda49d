PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Some of the pinned releases need Python 3.11. On 3.10, pip chooses the newest that fit.
PINS = $(shell $(PYTHON) -c "import sys; print('-c requirements/pins.txt' * (sys.version_info >= (3, 11)))")
INSTALL = $(BIN)/python -m pip install --quiet $(PINS)

OLD := .venv-megengine
# pyenv lists the versions that it has but has not made current.
PYTHON310 ?= $(shell for python in python3.10 "$$(pyenv root 2>/dev/null)"/versions/3.10*/bin/python; do \
	"$$python" -c "" 2>/dev/null && echo "$$python" && break; done)
NEW := .venv-newest
LLAMA := .venv-llama
S3 := .venv-s3
TF := .venv-tensorflow
# Building llama.cpp takes minutes, so its wheel is kept for other checkouts.
WHEELS ?= $(HOME)/.cache/isoeval/wheels
ENGINE := $(shell grep ^llama_cpp_python requirements/pins.txt)
CORE_TESTS := $(addprefix tests/,cache/test_stores.py cache/test_memoize.py cache/test_dependencies.py comparison/test_compare.py \
	comparison/test_verdict.py data evaluation metrics plugins ranks/test_merge.py store tensors)

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
export NNCF_CI := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
WITH_LLAMA := PATH="$$PATH:$(CURDIR)/$(LLAMA)/bin"

.PHONY: demo docs install test lint test-browser test-buckets test-conversions test-engines test-faults test-flax-keras test-hosts test-install test-kills test-llama test-megengine test-mutants test-newest test-pretrained test-slow test-zoo bench

demo: $(VENV)/.demo
	@$(BIN)/python examples/digits/demo.py

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict --quiet

install: $(VENV)/.llama $(TF)/.test

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-browser: $(VENV)/.test
	$(BIN)/python -m pytest -m browser

test-buckets: $(VENV)/.test $(S3)/.test
	$(BIN)/python -m pytest -m buckets

test-conversions: $(VENV)/.llama
	$(WITH_LLAMA) $(BIN)/python -m tests.language.table
	$(BIN)/python -m pytest -m faults tests/language

test-engines: $(VENV)/.test $(TF)/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/engines tests/mlx

test-faults: $(VENV)/.bench
	$(BIN)/python -m pytest -m faults tests/faults
	$(BIN)/python -m tests.engines.table

test-flax-keras: $(VENV)/.test
	KERAS_BACKEND=jax $(BIN)/python -m pytest -n 2 --dist worksteal tests/flax_keras
	KERAS_BACKEND=torch $(BIN)/python -m pytest -n 2 --dist worksteal tests/flax_keras

test-hosts: $(VENV)/.test
	$(BIN)/python -m pytest -m hosts

test-install: $(VENV)/.test
	$(BIN)/python -m pytest -m install

test-kills: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m kills

test-llama: $(VENV)/.llama
	$(WITH_LLAMA) $(BIN)/python -m pytest -m llama

test-megengine: $(VENV)/.test $(OLD)/.test
	@# Apart, because importing MegEngine flushes subnormal floats to zero, which Hypothesis refuses.
	ISOEVAL_CORE_ONLY=1 $(OLD)/bin/python -m pytest -m "not frameworks and not kills" tests/megengine
	ISOEVAL_CORE_ONLY=1 $(OLD)/bin/python -m pytest -n 2 -m "not frameworks and not kills" $(CORE_TESTS)
	rm -rf build/digits
	$(BIN)/python examples/digits/export.py build/digits
	$(OLD)/bin/python examples/digits/export_megengine.py build/digits

test-mutants: $(VENV)/.test
	$(BIN)/python -m tests.mutation.score torch
	$(BIN)/python -m tests.mutation.score paddle

test-newest: $(NEW)/.test
	ISOEVAL_CORE_ONLY=1 $(NEW)/bin/python -m pytest -n 2 -m "not frameworks and not kills" $(CORE_TESTS)

test-pretrained: $(VENV)/.test
	$(BIN)/python -m pytest -m pretrained

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 -m slow

test-zoo: $(VENV)/.test
	$(BIN)/python -m tests.zoo.sweep $(MODELS)

bench: $(VENV)/.bench
	$(WITH_LLAMA) $(BIN)/python benchmarks/run.py

$(VENV)/.demo: pyproject.toml requirements/demo.txt requirements/pins.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements/demo.txt -e ".[torch,paddle]"
	@touch $@

$(VENV)/.test: $(VENV)/.demo requirements/test.txt examples/tiny_backend/pyproject.toml
	$(INSTALL) -r requirements/test.txt -e examples/tiny_backend
	@# It would bring an older transformers, and tools for training that the tests do not use.
	$(INSTALL) --no-deps paddleformers
	@# Apart, since transformers imports it wherever it finds it, which takes seconds.
	$(INSTALL) --no-deps --upgrade --target $(VENV)/torchao torchao
	@touch $@

$(VENV)/.llama: $(VENV)/.test $(WHEELS)/$(subst ==,-,$(ENGINE)).built $(LLAMA)/.test
	$(INSTALL) --find-links "$(WHEELS)" $(ENGINE)
	@touch $@

$(WHEELS)/%.built:
	CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE=$(CURDIR)/requirements/llama_cpp.cmake" \
		$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir "$(WHEELS)" $(ENGINE)
	@touch $@

$(LLAMA)/.test:
	@command -v micromamba >/dev/null || { echo "llama-server comes from conda-forge. Install micromamba."; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(LLAMA)" --channel conda-forge 'llama.cpp=9222=cpu*'
	@touch $@

$(S3)/.test:
	@command -v micromamba >/dev/null || { echo "The S3 server comes from conda-forge. Install micromamba."; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(S3)" --channel conda-forge seaweedfs=4.18
	@touch $@

# Only to write LiteRT's files. It is apart, since Keras and transformers would import it wherever they find it.
$(TF)/.test: requirements/tensorflow.txt
	$(PYTHON) -m venv $(TF)
	$(TF)/bin/python -m pip install --quiet -r requirements/tensorflow.txt
	@touch $@

$(VENV)/.bench: $(VENV)/.llama $(S3)/.test $(TF)/.test requirements/bench.txt
	$(INSTALL) -r requirements/bench.txt
	@touch $@

$(OLD)/.test: pyproject.toml requirements/megengine.txt requirements/core.txt
	@test -n "$(PYTHON310)" || { echo "MegEngine needs Python 3.10. Install it, or set PYTHON310."; exit 1; }
	"$(PYTHON310)" -m venv $(OLD)
	$(OLD)/bin/python -m pip install --quiet -r requirements/megengine.txt -e .
	@touch $@

$(NEW)/.test: pyproject.toml requirements/core.txt
	@command -v micromamba >/dev/null || { echo "The newest Python comes from conda-forge. Install micromamba."; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(NEW)" --channel conda-forge python=3.15 pip
	$(NEW)/bin/python -m pip install --quiet -r requirements/core.txt -e .
	@touch $@
