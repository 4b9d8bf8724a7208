"""Installing a grader's requirements runs none of their code, and cannot fill the disk."""

import io
import tarfile
import zipfile

import psutil
import pytest

from tunery.core.disk import no_room
from tunery.core.errors import ApiError
from tunery.grading.saved import bundles
from tunery.schemas.base import InvalidInputError


@pytest.mark.services
def test_a_source_package_that_a_wheel_names_by_url_is_not_built(tmp_path):
    marker = tmp_path / "built"
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        "backend.py": f"open({str(marker)!r}, 'w')",
    }
    source = tmp_path / "inner-1.0.tar.gz"
    with tarfile.open(source, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"inner-1.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    project = tmp_path / "index/outer"
    project.mkdir(parents=True)
    (project / "index.html").write_text('<a href="outer-1.0-py3-none-any.whl">a</a>')
    with zipfile.ZipFile(project / "outer-1.0-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: outer\nVersion: 1.0\nRequires-Dist: inner @ {source.as_uri()}\n"
        wheel.writestr("outer-1.0.dist-info/METADATA", metadata)
        wheel.writestr("outer-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("outer-1.0.dist-info/RECORD", "")
    (tmp_path / "bundle").mkdir()
    with pytest.raises(InvalidInputError) as refusal:
        bundles._install(["outer"], tmp_path / "bundle/packages", project.parent.as_uri(), lambda: None)
    assert not marker.exists()
    assert "built from source" in refusal.value.message


@pytest.mark.parametrize(("fault", "message"), [("large", "more than 1 GB"), ("full", "too little room")])
def test_pip_is_stopped_while_it_takes_too_much_disk(tmp_path, monkeypatch, fault, message):
    def require_room():
        if fault == "full":
            raise no_room()

    monkeypatch.setattr(bundles, "MAX_INSTALLED_BYTES", 1000)
    monkeypatch.setattr(bundles, "MEASURE_SECONDS", 0)
    target = tmp_path / "bundle/packages"
    target.mkdir(parents=True)
    endless_download = ["sh", "-c", 'head -c 3000 /dev/zero > "$TMPDIR/wheel"; exec sleep 600']
    earlier_children = set(psutil.Process().children())
    with pytest.raises((InvalidInputError, ApiError)) as refusal:
        bundles._run_pip(endless_download, target, {}, require_room)
    assert message in refusal.value.message
    assert list(tmp_path.iterdir()) == [target.parent]
    assert set(psutil.Process().children()) <= earlier_children  # a zombie counts too
