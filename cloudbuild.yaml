# Builds the worker image, and a launcher image for each Flex template. See docs/dataflow.md.
substitutions:
  _TAG: latest
  _ALLOW: ""
  _FLASH_ATTN: ""
  # _REPOSITORY has no default: give the path of an Artifact Registry repository.

steps:
  - id: worker
    name: gcr.io/cloud-builders/docker
    args:
      - build
      - --target=worker
      - --build-arg=FLASH_ATTN=${_FLASH_ATTN}
      - --tag=${_REPOSITORY}/worker:${_TAG}
      - .
  - id: launcher-batch
    name: gcr.io/cloud-builders/docker
    waitFor: ["-"]
    args:
      - build
      - --target=launcher
      - --build-arg=KIND=batch
      - --build-arg=WORKER_IMAGE=${_REPOSITORY}/worker:${_TAG}
      - --build-arg=ALLOW=${_ALLOW}
      - --tag=${_REPOSITORY}/launcher-batch:${_TAG}
      - .
  - id: launcher-streaming
    name: gcr.io/cloud-builders/docker
    waitFor: [launcher-batch]
    args:
      - build
      - --target=launcher
      - --build-arg=KIND=streaming
      - --build-arg=WORKER_IMAGE=${_REPOSITORY}/worker:${_TAG}
      - --build-arg=ALLOW=${_ALLOW}
      - --tag=${_REPOSITORY}/launcher-streaming:${_TAG}
      - .

images:
  - ${_REPOSITORY}/worker:${_TAG}
  - ${_REPOSITORY}/launcher-batch:${_TAG}
  - ${_REPOSITORY}/launcher-streaming:${_TAG}

options:
  # No machineType: a region's quota often refuses anything larger than the default.
  diskSizeGb: 200
  env: [DOCKER_BUILDKIT=1]
  logging: CLOUD_LOGGING_ONLY
# Compiling flash-attn can take hours.
timeout: 14400s
