PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-slow test-real test-rest test-wheel chaos lint bench peers install model engine

demo: engine
	$(BIN)/beam-llm run --input examples/data/questions.jsonl --output out/answers.jsonl --model $(MODEL) \
	  --prompt_template_file examples/questions.jinja --max_new_tokens 40
	@$(BIN)/python examples/show_answers.py out/answers.jsonl

# The two halves run side by side.
test: install
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-real test-rest

test-real: model
	$(BIN)/pytest -q tests/real tests/release

test-rest: lint test-wheel
	$(BIN)/pytest -q --ignore tests/real --ignore tests/release --ignore tests/slow

# Needs micromamba, for llama.cpp.
test-slow: model
	$(BIN)/python -m tests.slow.llama
	$(BIN)/pytest -q tests/slow

test-wheel: install
	UV=$(BIN)/uv PYTHON=$(BIN)/python tests/wheel/run.sh

# Every crash point, which takes hours. For a part of them: make chaos PART=2/8
PART ?= 1/1
chaos: install
	CHAOS_PART=$(PART) $(BIN)/pytest -q -s tests/chaos

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/deptry beam_llm pipelines
	UV=$(BIN)/uv docker/lock.sh --check

# For its options: make bench ARGS=--help
bench: engine
	$(BIN)/python -m benchmarks $(ARGS)

# Ray Data and Daft, which the benchmark includes if they are here.
peers: install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-peers
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-peers -r benchmarks/peers.txt

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

# Tests reach loopback only, so their model is downloaded first.
model: engine
	$(BIN)/hf download --quiet $(MODEL) --include '*.json' --include '*.txt' --include model.safetensors

engine: install
	$(BIN)/beam-llm engine install --allow_community_build
