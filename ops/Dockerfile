# One image for each kind of node. From the repository's root:
#   docker build -f ops/Dockerfile -t egolap:cpu .
#   docker build -f ops/Dockerfile -t egolap:tpu --build-arg JAX="jax[tpu]" .
#   docker build -f ops/Dockerfile -t egolap:gpu --build-arg JAX="jax[cuda12]" .
FROM python:3.14-slim
ARG JAX=jax

# KubeRay's probes call wget, and Ray's cluster launcher calls rsync.
RUN apt-get update && apt-get install -y --no-install-recommends rsync wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY egolap /src/egolap
COPY configs /src/configs
RUN pip install --no-cache-dir "/src[gcs]" "${JAX}" "ray[default]" && rm -r /src

RUN useradd --create-home --uid 1000 egolap
USER 1000
WORKDIR /home/egolap
ENV RAY_USAGE_STATS_ENABLED=0
