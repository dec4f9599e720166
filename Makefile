PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Two test processes with one thread each are quicker than one with two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: run test test-all lint figures

run: $(READY)  ## train the default case on generated data; add settings with ARGS="case=ocr_crnn"
	$(BIN)/python train.py $(ARGS)

test: lint  ## one example of each slow matrix
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

figures: $(READY)  ## measure docs/results.md anew, and draw docs/memory.png; takes up to an hour
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[peers]"
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/growth.py
	for file in benchmarks/time_*.py; do $(BIN)/python benchmarks/run.py $$(basename $$file .py | cut -c6-) || exit 1; done
	$(PYTEST) -rPf -k "on_real or citeulike or peaks_agree or twin_fits or rss_is_flat or clustering_helps" > .venv/figures.log; \
		status=$$?; grep -E '^(FIGURE|FAILED)|passed|failed' .venv/figures.log; exit $$status

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0 --editable ".[dev]"
	touch $@
