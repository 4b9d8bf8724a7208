# The API and the gateway. `make images` builds it.
ARG BASE=debian:12-slim
FROM $BASE
# pip and uv trust the base's certificates, so a base can add those of a proxy.
ARG PIP_CERT=/etc/ssl/certs/ca-certificates.crt
ARG SSL_CERT_FILE=$PIP_CERT
ENV PATH=/opt/tunery/bin:$PATH VIRTUAL_ENV=/opt/tunery

COPY infra/docker/prepare infra/docker/tools.txt /build/
RUN /build/prepare

COPY infra/docker/server.txt /build/
RUN uv pip install --no-cache --compile-bytecode --requirement /build/server.txt

COPY pyproject.toml README.md /build/source/
COPY src /build/source/src
RUN uv pip install --no-cache --no-deps --build-constraint /build/tools.txt /build/source \
    && python -m compileall -q /opt/tunery/lib/*/site-packages/tunery

USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["python", "-P", "-m", "tunery"]
CMD ["serve", "--host", "0.0.0.0"]
