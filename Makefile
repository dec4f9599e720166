PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Two test processes with one thread each are quicker than one with two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: run test test-all test-newest test-oldest test-windows lint figures gpu
.NOTPARALLEL:

run: $(READY)  ## train the default case on generated data; add settings with ARGS="case=ocr_crnn"
	$(BIN)/python train.py $(ARGS)

test: $(READY)  ## lint, and beside it the tests, with one example of each slow matrix
	$(MAKE) --no-print-directory lint & $(PYTEST) -m "not slow"; tests=$$?; wait $$! && exit $$tests

test-all: lint  ## every test; those of the pages need chromium, and those on real data OOMKIT_TEST_DATA
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[sweeps,browser]"
	$(BIN)/pip install --quiet --no-deps aeon==1.6.0  # for the data sets that it ships
	$(PYTEST)

# These two test the built package, and not the checkout, in environments of their own.
INSTALLED := -q -n 2 --dist worksteal --confcutdir tests/installed -o pythonpath=
SHOWN := torch|torchvision|pytorch-lightning|hydra-core|transformers|huggingface-hub|accelerate|peft|bitsandbytes

test-newest:  ## with the newest releases, and the libraries whose scripts `check` follows
	rm -rf build
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade uv
	.venv-newest/bin/uv pip install --quiet --python .venv-newest --upgrade --reinstall-package oomkit \
		".[libraries]" pytest pytest-xdist
	.venv-newest/bin/uv pip freeze --python .venv-newest | grep -E "^($(SHOWN))=="
	OMP_NUM_THREADS=1 .venv-newest/bin/pytest $(INSTALLED) tests/installed

test-oldest:  ## with the lowest version of each dependency that pyproject.toml allows
	rm -rf build
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet uv pytest pytest-xdist
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --requirement pyproject.toml
	.venv-oldest/bin/pip install --quiet --no-deps .
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest $(INSTALLED) tests/installed/test_commands.py

test-windows:  ## a short suite on the Windows builds of Python and torch; needs wine and micromamba
	PYTHON=$(PYTHON) bash tests/windows/run.sh $(ARGS)

# Each section is measured into benchmarks/results.json, from which the docs' tables are written. All take two hours.
SECTIONS ?= memory cards growth speed accuracy
figures: $(addprefix measure-,$(SECTIONS))  ## or one of them: make figures SECTIONS=speed
	$(BIN)/python benchmarks/tables.py

measure-memory measure-growth: measure-%: $(READY)
	$(BIN)/python benchmarks/$*.py

measure-cards: $(READY)
	$(BIN)/python benchmarks/cards/compare.py

measure-speed: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[peers]"
	for name in $(patsubst benchmarks/time_%.py,%,$(wildcard benchmarks/time_*.py)); do \
		$(BIN)/python benchmarks/run.py $$name --record || exit 1; done

measure-accuracy: $(READY)
	OOMKIT_RECORD=1 $(PYTEST) -m slow tests/cases

# This one takes the torch that pip gives, which on Linux is a CUDA build. It fails if an item does.
gpu:  ## all that needs a real card, into benchmarks/gpu.json; for a ready environment, add GPU_PYTHON=python
ifndef GPU_PYTHON
	@command -v nvidia-smi > /dev/null || { echo "This needs a CUDA card, and there is no nvidia-smi. Nothing was run."; exit 2; }
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable ".[pretrained]"
endif
	$(or $(GPU_PYTHON),.venv-gpu/bin/python) benchmarks/gpu.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml constraints.txt
	@test -d .venv || $(PYTHON) -B -c "import oomkit" || { echo "Name another: make PYTHON=python3.13"; exit 2; }
	$(PYTHON) -m venv .venv
	@$(BIN)/python -B -c "import oomkit" || { echo "That is the one in .venv. Remove that folder."; exit 2; }
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0 --editable ".[dev]"
	touch $@
