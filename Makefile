PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint stubs bench chaos

demo: .venv/base
	$(BIN)/baygo demo

test: .venv/dev
	$(BIN)/pytest -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=. --pyi_out=. --grpc_python_out=. \
		protos/peer/wire/baygo.proto

bench: .venv/dev
	$(BIN)/python -m benchmarks.neural

# The tools are looked for first, since installing takes minutes.
chaos:
	@$(PYTHON) benchmarks/hosts.py
	@$(MAKE) --no-print-directory --silent .venv/dev
	$(BIN)/python -m benchmarks.chaos

.venv/base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/base
	sh peer/provision/templates/install-torch.sh $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
