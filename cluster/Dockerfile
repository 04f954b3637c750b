# Build from the repository's root, and push to a registry of your own:
#   docker build -f cluster/Dockerfile -t REGISTRY/expert-gate .
# torch brings its own CUDA libraries, so one image serves nodes with and without GPUs.
FROM python:3.14-slim

# The head's autoscaler sets up workers with ssh and rsync. KubeRay's health checks call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY orchestrator /source/orchestrator
COPY workloads /source/workloads
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source boto3

# The launcher mounts Ray's token from the host's user 1000, and only its owner can read it.
# Docker would make the folder for it as root.
RUN useradd --create-home --uid 1000 ray && install --directory --owner ray /home/ray/.ray
USER ray
WORKDIR /home/ray
# The launcher takes HOME from here, and otherwise assumes /root.
ENV HOME=/home/ray RAY_USAGE_STATS_ENABLED=0
# It passes only --runtime=nvidia, which shows no GPU without these.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
CMD ["expertgate", "--help"]
