# The API and the gateway. From the repository's root:
#   docker build -f infra/docker/server.Dockerfile -t tunery-server .
FROM python:3.12-slim
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt ".[server]"
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["python", "-P", "-m", "tunery"]
CMD ["serve", "--host", "0.0.0.0"]
