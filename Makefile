# Each target sets up what it needs. They use the real GPU if there is one, else the simulated one.
.PHONY: demo test test-colab matrix lint bench

# Without cached bytecode, each of the tests' many kernels would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = -m pytest -q -n 2 --dist loadfile

demo: .venv/.ready
	@.venv/bin/python -m tools.demo

test: .venv/.ready
	.venv/bin/python $(PYTEST)

test-colab: .venv-colab/.ready
	.venv-colab/bin/python $(PYTEST) -m colab

matrix: test-colab .venv-oldest/.ready .venv-newest/.ready .venv-cpu/.ready
	.venv-oldest/bin/python $(PYTEST) -m "colab or not kernel"
	.venv-newest/bin/python $(PYTEST) -m "colab or not kernel"
	.venv-cpu/bin/python $(PYTEST)

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	labextension/check

bench: .venv/.ready .venv-colab/.ready
	.venv/bin/python -m bench
	.venv-colab/bin/python -m bench latency

.venv/.ready: pyproject.toml tools/environment
	@tools/environment main .venv

.venv-%/.ready: pyproject.toml tools/environment
	@tools/environment $* .venv-$*
