# docker build --target slim --tag omnifleet:0.2.0 .        heads, coordinators, stages with no model
# docker build --target cuda --tag omnifleet-cuda:0.2.0 .   replicas
# docker build --target etcd --tag omnifleet-etcd:0.2.0 .   the chart's bundled etcd

ARG CUDA_IMAGE=nvidia/cuda:13.0.1-base-ubuntu24.04

FROM debian:bookworm-slim AS etcd
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-server \
    && rm -rf /var/lib/apt/lists/*
# etcd 3.4 starts on arm64 only if it is told to.
ENV ETCD_UNSUPPORTED_ARCH=arm64
USER 10001:10001
CMD ["etcd"]

# torch's wheels bring their own CUDA libraries. Triton needs a C compiler when it runs.
FROM ${CUDA_IMAGE} AS cuda
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/omnifleet \
    && useradd --uid 10001 --create-home omnifleet \
    && install --directory --owner omnifleet /cache
ENV PATH=/opt/omnifleet/bin:$PATH XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
# `voice` brings piper-tts, which is under the GPL-3.0. vLLM has pins of its own: give it CONSTRAINTS=/dev/null.
ARG EXTRAS=voice,diffusers
ARG CONSTRAINTS=constraints.txt
RUN --mount=type=bind,target=/source \
    cd /source && pip install --no-cache-dir --constraint "$CONSTRAINTS" ".[$EXTRAS]"
USER 10001:10001
CMD ["omni-replica", "--help"]

# Last, so that it is the default.
FROM python:3.11-slim AS slim
RUN useradd --uid 10001 --create-home omnifleet \
    && install --directory --owner omnifleet /cache
ENV XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
# Turn detection needs only a model file from silero-vad, and not the torch that the package asks for.
RUN --mount=type=bind,target=/source \
    cd /source && pip install --no-cache-dir --constraint constraints.txt ".[otel,redis]" onnxruntime \
    && pip install --no-cache-dir --constraint constraints.txt --no-deps silero-vad
USER 10001:10001
CMD ["omni-head", "--help"]
