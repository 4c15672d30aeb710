# Two targets on one lock, so that the launcher and the workers have the same Python and Beam.
#   worker    runs the job, with vLLM on a GPU
#   launcher  starts a Flex template; it has no GPU software, as its 12 minutes include the pull
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.78.0

FROM astral/uv:0.13.15 AS uv
FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS beam
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:20230622_RC00 AS google-launcher


FROM python:${PYTHON_VERSION}-slim-bookworm AS launcher
COPY --from=uv /uv /usr/local/bin/uv
COPY --from=google-launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_SYSTEM_PYTHON=1
WORKDIR /opt/beam-llm
COPY pyproject.toml docker/requirements.lock ./
RUN uv pip install --constraints requirements.lock --requirements pyproject.toml --extra mlflow
COPY README.md LICENSE ./
COPY beam_llm beam_llm
COPY pipelines pipelines
RUN uv pip install --no-deps .

# batch or streaming
ARG KIND=batch
# The only worker image that the template's callers may use.
ARG WORKER_IMAGE=""
# Folders of trusted code, and names of guarded options, that callers may use. See docs/dataflow.md.
ARG ALLOW=""
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/beam-llm/pipelines/${KIND}_inference.py \
    BEAM_LLM_WORKER_IMAGE=${WORKER_IMAGE} \
    BEAM_LLM_TEMPLATE_ALLOW=${ALLOW}
RUN test -f "$FLEX_TEMPLATE_PYTHON_PY_FILE"
ENTRYPOINT ["/opt/google/dataflow/python_template_launcher"]


# vLLM compiles kernels as it starts, so it needs the compilers of the devel image.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04 AS worker
ARG PYTHON_VERSION
COPY --from=uv /uv /usr/local/bin/uv
COPY --from=beam /opt/apache/beam /opt/apache/beam
# Dataflow mounts the driver at /usr/local/nvidia, and picks the user, who must be able to read Python.
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON_INSTALL_DIR=/opt/python \
    VIRTUAL_ENV=/opt/venv \
    PATH=/opt/venv/bin:/usr/local/nvidia/bin:${PATH} \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib64 \
    RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1 \
    BEAM_LLM_HOME=/var/tmp/beam-llm
WORKDIR /opt/beam-llm
COPY pyproject.toml docker/requirements.lock ./
# Beam's boot program needs pip, which --seed adds.
RUN uv venv --seed --managed-python --python "$PYTHON_VERSION" "$VIRTUAL_ENV" \
    && uv pip install --constraints requirements.lock --requirements pyproject.toml --extra gpu --extra mlflow
# Or each H100 or newer compiles these as it starts. `vllm download-kernels` runs this, but needs a GPU.
RUN python -m flashinfer download-kernels

# A version of flash-attn, for a model whose own code imports it. vLLM has its own copy.
ARG FLASH_ATTN=""
RUN if [ -n "$FLASH_ATTN" ]; then \
      MAX_JOBS=4 uv pip install --constraints requirements.lock --no-build-isolation "flash-attn==$FLASH_ATTN"; \
    fi

COPY README.md LICENSE docker/with-driver.sh ./
COPY beam_llm beam_llm
RUN uv pip install --no-deps .
# A launch compares these with its own versions.
ARG BEAM_VERSION
LABEL beam-llm.version=0.2.0 beam-llm.beam=${BEAM_VERSION} beam-llm.python=${PYTHON_VERSION}
ENTRYPOINT ["/bin/sh", "/opt/beam-llm/with-driver.sh", "/opt/apache/beam/boot"]
