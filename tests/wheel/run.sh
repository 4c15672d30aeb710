#!/bin/sh
# Builds the wheel, installs it with no extras outside the checkout, and runs job.py there.
set -eu
cd "$(dirname "$0")/../.."
uv=${UV:-uv}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# From a copy, so that nothing that an earlier build left behind gets into the wheel.
mkdir "$scratch/source"
cp -R pyproject.toml setup.py README.md LICENSE beam_llm "$scratch/source"
"$uv" venv --quiet --python "${PYTHON:-python3}" "$scratch/venv"
"$uv" build --quiet --wheel --python "$scratch/venv" --out-dir "$scratch" "$scratch/source"
"$uv" pip install --quiet --python "$scratch/venv" "$scratch"/*.whl

cp tests/wheel/job.py tests/support/stand_in.py "$scratch"
cd "$scratch"
env -u PYTHONPATH -u BEAM_LLM_API_KEY BEAM_LLM_HOME="$scratch/home" venv/bin/python job.py
