PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL_FILES := --include '*.json' --include '*.txt' --include model.safetensors

.PHONY: demo test test-slow test-real test-jobs test-rest test-wheel chaos fuzz cloud-check lint generated lock bench peers install model engine

demo: engine
	$(BIN)/beam-llm run --input examples/data/questions.jsonl --output out/answers.jsonl --model $(MODEL) \
	  --prompt_template_file examples/questions.jinja --max_new_tokens 40
	@$(BIN)/python examples/show_answers.py out/answers.jsonl

# The three parts run side by side.
test: install
	$(MAKE) --jobs=3 --output-sync --no-print-directory test-real test-jobs test-rest

test-real: model
	$(BIN)/pytest -q tests/real

JOB_TESTS := tests/job tests/chaos tests/merge tests/release tests/regressions
test-jobs: install
	$(BIN)/pytest -q $(JOB_TESTS)

test-rest: install
	$(MAKE) --jobs=1 --no-print-directory lint test-wheel
	$(BIN)/pytest -q $(addprefix --ignore=,tests/real tests/slow $(JOB_TESTS))

# Needs micromamba, for llama.cpp and SeaweedFS.
test-slow: model
	$(BIN)/hf download --quiet cross-encoder/ms-marco-MiniLM-L6-v2 $(MODEL_FILES)
	$(BIN)/hf download --quiet HuggingFaceTB/SmolVLM-256M-Instruct $(MODEL_FILES)
	$(BIN)/python -m tests.slow.llama
	$(BIN)/python -m tests.slow.seaweed
	$(BIN)/pytest -q tests/slow

test-wheel: install
	UV=$(BIN)/uv PYTHON=$(BIN)/python tests/wheel/run.sh

# Every crash point, which takes hours. For a part of them: make chaos PART=2/8
PART ?= 1/1
chaos: install
	CHAOS_PART=$(PART) $(BIN)/pytest -q -s tests/chaos

# A minute for each parser.
fuzz: install
	$(BIN)/python -m tests.fuzz

# Spends about $1 in a Google Cloud project, and asks first: make cloud-check PROJECT=my-project
cloud-check: install
	$(BIN)/uv venv --quiet --allow-existing --python 3.11 .venv-cloud
	$(BIN)/uv pip install --quiet --python .venv-cloud -c docker/requirements.lock --editable .
	.venv-cloud/bin/python scripts/cloud_check.py --project '$(PROJECT)' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/deptry beam_llm pipelines
	UV=$(BIN)/uv docker/lock.sh --check

generated: install
	$(BIN)/python -m beam_llm.cli.reference > docs/options.md
	$(BIN)/beam-llm template metadata batch > pipelines/batch_inference_metadata.json
	$(BIN)/beam-llm template metadata streaming > pipelines/streaming_inference_metadata.json

# Keeps the versions that are locked. To raise them: make lock ARGS=--upgrade
lock:
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
	  --quiet --no-header --no-annotate --output-file requirements.lock $(ARGS)
	UV=$(BIN)/uv docker/lock.sh $(ARGS)

# For its options: make bench ARGS=--help
bench: model
	$(BIN)/python -m benchmarks $(ARGS)

# Ray Data and Daft, layered over the engine's packages. The benchmark's peers run here.
peers: engine
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-peers
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-peers -r benchmarks/peers.txt
	$(BIN)/python -c 'from beam_llm.engine.locate import private_venv as v; print(*v().glob("lib/*/site-packages"))' \
	  > "$$(echo .venv-peers/lib/*/site-packages)/engine.pth"

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements.lock --editable '.[dev]'
	touch $@

# Tests reach loopback only, so their models are downloaded first.
model: engine
	$(BIN)/hf download --quiet $(MODEL) $(MODEL_FILES)
	$(BIN)/hf download --quiet sentence-transformers/all-MiniLM-L6-v2 $(MODEL_FILES)

engine: install
	$(BIN)/beam-llm engine install --allow_community_build
