# Build from the repository's root: docker build -f docker/Dockerfile .
FROM python:3.12-slim AS build
ENV PATH=/app/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /app/source

# The largest layer comes first. CUDA wheels bring their own libraries, so one base image serves both.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /app/venv && pip install --index-url "$TORCH_INDEX" "torch>=2.11" "torchvision>=0.26"

# The other dependencies change with setup.cfg alone.
ARG EXTRAS=examples
COPY setup.cfg docker/requirements.py ./
RUN python requirements.py "$EXTRAS" > requirements.txt && pip install --requirement requirements.txt

COPY . .
RUN pip wheel --no-deps --wheel-dir /app/wheels . && pip install --no-deps --prefix /app/fedloom /app/wheels/*.whl

FROM python:3.12-slim
# client.compile builds C++ while a job runs, and FedKSeed's kernel and Triton build C. g++ brings cc and the C headers.
# Debian's mirrors drop old versions, so a pinned one would soon fail.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 10001 fedloom && install -d -o fedloom /app/runs
COPY --from=build /app/venv /app/venv
COPY --from=build /app/fedloom /app/venv
COPY examples /app/examples
ENV PATH=/app/venv/bin:$PATH
WORKDIR /app
USER 10001
ENTRYPOINT ["fedloom"]
CMD ["--help"]
