PYTHON ?= python3
# Installed first, so that you can choose a build: make demo TORCH="torch==2.13.0"
TORCH ?= torch

.PHONY: demo test lint

demo: .venv/installed
	.venv/bin/python run_all.py --demo

test: .venv/installed
	.venv/bin/python -m pytest -q

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy *.py steadyguard study benchmarks

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q $(TORCH)
	.venv/bin/pip install -q -e ".[dev]"
	touch $@
