# Training, merges, evaluations and engines. `make images` builds it.
ARG BASE=debian:12-slim
FROM $BASE
# pip and uv trust the base's certificates, so a base can add those of a proxy.
ARG PIP_CERT=/etc/ssl/certs/ca-certificates.crt
ARG SSL_CERT_FILE=$PIP_CERT
ENV PATH=/opt/tunery/bin:$PATH VIRTUAL_ENV=/opt/tunery

# Triton and torch.compile build their launchers as they run.
COPY infra/docker/prepare infra/docker/tools.txt /build/
RUN /build/prepare g++ python3-dev

# With EXTRA=trainer the image has no vLLM, and serves with the embedded engine.
ARG EXTRA=vllm
# A folder or a page that lists torch's CPU wheels. With it, and EXTRA=trainer, the image has no CUDA either.
ARG CPU_TORCH=
# vLLM needs older libraries than Tunery, so it has an environment of its own. One step installs both, so that
# they share torch and CUDA as hard links.
COPY infra/docker/workload.txt src/tunery/engine/vllm.txt /build/
RUN set -e; export UV_CACHE_DIR=/build/cache UV_LINK_MODE=hardlink UV_COMPILE_BYTECODE=1; \
    if [ -n "$CPU_TORCH" ]; then sed -i -E '/^(nvidia-|cuda-|triton=)/d' /build/workload.txt; fi; \
    uv pip install ${CPU_TORCH:+--find-links "$CPU_TORCH"} --requirement /build/workload.txt; \
    if [ "$EXTRA" = vllm ]; then \
        uv venv --python /opt/tunery/bin/python /opt/tunery/vllm; \
        uv pip install --python /opt/tunery/vllm --requirement /build/vllm.txt; \
        ln -s /opt/tunery/vllm/bin/vllm /opt/tunery/bin/vllm; \
    fi; \
    rm -rf /build/cache

COPY pyproject.toml README.md /build/source/
COPY src /build/source/src
RUN uv pip install --no-cache --no-deps --build-constraint /build/tools.txt /build/source \
    && python -m compileall -q /opt/tunery/lib/*/site-packages/tunery

# Where some clouds mount NVIDIA's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["python", "-P", "-m", "tunery.runner"]
