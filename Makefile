PYTHON ?= python3
# A pair known to work. `make demo TORCH=` lets pip choose.
TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := .venv/bin

.PHONY: demo test test-slow test-shared test-floors lint docs

demo: .venv/installed
	$(BIN)/uqtool run recipes/digits.yaml

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-slow: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

test-shared: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m shared
	OMP_NUM_THREADS=1 PYTHONPATH=../shared/tools $(BIN)/pytest -q -n auto --maxprocesses 4 \
		-p on_simulated_cuda tests/commands/test_cuda.py

# The tests again, with the oldest version of each dependency that pyproject.toml allows.
test-floors:
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install -q uv
	.venv-floors/bin/uv pip install -q --python .venv-floors --resolution lowest-direct \
		-e ".[onnx,peft,serve]"
	.venv-floors/bin/uv pip install -q --python .venv-floors \
		pytest pytest-xdist jiwer mapie pycocotools pytorch-ood sentence-transformers seqeval torchmetrics
	OMP_NUM_THREADS=1 .venv-floors/bin/pytest -q -n auto --maxprocesses 4 -m 'not shared'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/reference.py > docs/commands.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e ".[dev]"
	touch $@ .venv/installed
