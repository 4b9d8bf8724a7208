"""Builds the images with Buildah, as `make images` does, on a base that is made here."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build(image, tag, *flags):
    subprocess.run([ROOT / "infra/test-base"], check=True)
    settings = {"BUILDER": "buildah", "BASE": "localhost/tunery-base", "TAG": tag, "BUILD_FLAGS": " ".join(flags)}
    subprocess.run([ROOT / "infra/build-images", image], env=os.environ | settings, check=True)
    return f"localhost/tunery-{image}:{tag}"


@pytest.fixture(scope="package", autouse=True)
def _without_a_container_runtime():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        yield


@pytest.fixture(scope="package")
def server_image():
    return build("server", "test")


@pytest.fixture(scope="package")
def cuda_image():
    return build("workload", "test")


@pytest.fixture(scope="package")
def cpu_image():
    """Where pip knows no folder with torch's CPU wheels, it has the CUDA build, which runs on a CPU too."""
    wheels = os.environ.get("PIP_FIND_LINKS", "")
    torch = [f"--volume={wheels}:/wheels:ro", "--build-arg=CPU_TORCH=/wheels"] if wheels.startswith("/") else []
    return build("workload", "test-cpu", "--build-arg=EXTRA=trainer", *torch)
