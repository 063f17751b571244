# Each target sets up what it needs. They use the real GPU if there is one, else the simulated one.
.PHONY: demo test test-colab test-all matrix lint bench gpu-check gpu-wheels

# Without cached bytecode, each of the tests' many kernels would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
# uv looks for other versions of Python on the PATH, where pyenv does not put them.
PYENV_FOLDERS = $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/*/bin)
TOX = PATH="$$PATH$$(printf ':%s' $(PYENV_FOLDERS) /usr/bin)" .venv-tools/bin/tox run

demo: .venv/.ready
	@.venv/bin/python -m tools.demo

test: .venv/.ready
	$(TOX) -e main

test-colab: .venv-colab/.ready
	$(TOX) -e colab

test-all: .venv/.ready .venv-colab/.ready
	$(TOX) -e main -- tests
	$(TOX) -e colab -- -m colab

matrix: .venv-colab/.ready .venv-oldest/.ready .venv-newest/.ready .venv-cpu/.ready
	$(TOX) -e colab -- -m "colab and not thorough"
	$(TOX) -e oldest,newest,cpu

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	labextension/check

bench: .venv/.ready
	.venv/bin/python -m bench

# These two set nothing up: they use the machine's own Python if it has torch.
PYTHON ?= $(shell python3 -c 'import importlib.util as u; print("python3" if u.find_spec("torch") else ".venv/bin/python")')

gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

gpu-wheels:
	$(PYTHON) -m tools.gpu_check.wheels $(ARGS)

.venv-tools/bin/tox:
	@python3 -m venv .venv-tools
	@.venv-tools/bin/pip install --quiet --disable-pip-version-check tox tox-uv

.venv/.ready: pyproject.toml tox.ini | .venv-tools/bin/tox
	@echo "Setting up .venv. The first time, this downloads torch."
	@$(TOX) -qq --notest --recreate -e main && touch $@

.venv-%/.ready: pyproject.toml tox.ini | .venv-tools/bin/tox
	@echo "Setting up .venv-$*. The first time, this downloads torch."
	@$(TOX) -qq --notest --recreate -e $* && touch $@
