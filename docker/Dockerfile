# Build from the repository's root: docker build --file docker/Dockerfile --tag fedloom .
# BASE needs Python 3.11 or later with pip, and either g++ or apt.
ARG BASE=python:3.12-slim
ARG EXTRAS=dp,examples,excel

# A stage of its own, so that only a change to the requirements installs them again.
FROM ${BASE} AS requirements
ARG EXTRAS
WORKDIR /tmp
COPY setup.cfg docker/requirements.py ./
RUN python3 requirements.py "$EXTRAS" torch torchvision > requirements.txt

FROM ${BASE}
# hadolint ignore=DL3002,DL3066
USER root
ARG PIP_BREAK_SYSTEM_PACKAGES=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /app

# client.compile builds C++ while a job runs, and FedKSeed's kernel and Triton build C. g++ brings cc and the C headers.
# Debian's mirrors drop old versions, so a pinned one would soon fail.
# hadolint ignore=DL3008
RUN command -v g++ || (apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*)

# The largest layer comes first. CUDA wheels bring their own libraries, so one base serves CPUs and GPUs.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY docker/install_torch.py source/docker/
RUN python3 source/docker/install_torch.py "$TORCH_INDEX" source/constraints.txt

# The import compiles what the base has left uncompiled, which a user who cannot write there would do at each start.
COPY --from=requirements /tmp/requirements.txt source/
# hadolint ignore=DL3042
RUN python3 -m pip install --constraint source/constraints.txt --requirement source/requirements.txt "setuptools>=70.1" \
    && python3 -c "import torchvision"

# These are open to any user, so that `docker run --user` works. A new volume takes the mode of its folder.
# An example's relative `out` starts beside it, so the link leads that into /app/runs too.
RUN useradd --no-create-home --uid 10001 fedloom \
    && install -d -m 1777 /home/fedloom runs state notes \
    && mkdir examples \
    && ln -s ../runs examples/runs
ARG EXTRAS
ENV HOME=/home/fedloom FEDLOOM_STATE=/app/state FEDLOOM_IMAGE_EXTRAS=$EXTRAS
ENTRYPOINT ["fedloom"]
CMD ["--help"]

# Only these steps follow a change to the source, and they need no network.
COPY . source/
# hadolint ignore=DL3042
RUN python3 -m pip install --no-deps --no-build-isolation --no-index ./source \
    && cp -R source/examples source/docker/trial . \
    && chmod -R a+rX examples trial \
    && rm -rf source
USER 10001
