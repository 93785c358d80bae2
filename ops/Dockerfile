# One image for each kind of node. From the repository's root:
#   docker build -f ops/Dockerfile -t egolap:cpu .
#   docker build -f ops/Dockerfile -t egolap:tpu --build-arg JAX="jax[tpu]" .
#   docker build -f ops/Dockerfile -t egolap:gpu --build-arg JAX="jax[cuda12]" .
# For vLLM, build the GPU image with JAX="jax[cuda13]" and --build-arg EXTRAS=gcs,wandb,vllm.
FROM python:3.14-slim
ARG JAX=jax
ARG EXTRAS=gcs,wandb

# GKE mounts the NVIDIA driver here, and pip's CUDA wheels do not hold it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH

# KubeRay's probes call wget, and Ray's cluster launcher calls rsync.
RUN apt-get update && apt-get install -y --no-install-recommends rsync wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY egolap /src/egolap
COPY configs /src/configs
RUN pip install --no-cache-dir "/src[${EXTRAS}]" "${JAX}" "ray[default]" && rm -r /src

RUN useradd --create-home --uid 1000 egolap
USER 1000
WORKDIR /home/egolap
ENV RAY_USAGE_STATS_ENABLED=0
