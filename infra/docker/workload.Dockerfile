# Training, merges, evaluations and engines. From the repository's root:
#   docker build -f infra/docker/workload.Dockerfile -t tunery-workload .
# With --build-arg EXTRA=trainer it has no vLLM, and serves with the embedded engine.
# Not the slim image, because Triton compiles its kernels with gcc as it runs.
FROM python:3.12
ARG EXTRA=vllm
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRA]"
# Where some clouds mount NVIDIA's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["python", "-P", "-m", "tunery.runner"]
