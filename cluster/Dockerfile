# Build from the repository's root, and push to a registry of your own:
#   docker build -f cluster/Dockerfile -t REGISTRY/expert-gate .
# torch brings its own CUDA libraries, so one image serves nodes with and without GPUs.
FROM python:3.11-slim

# The launcher copies files with rsync, and KubeRay's health checks call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY orchestrator /source/orchestrator
COPY workloads /source/workloads
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source boto3

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["expertgate", "--help"]
