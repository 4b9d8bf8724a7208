import io
import tarfile
import zipfile

import pytest

from tunery import APIError


@pytest.fixture
def folder(tmp_path):
    files = {
        "grader.py": "import json, pathlib, rules\nTABLE = json.loads(pathlib.Path('data/table.json').read_text())\n"
        "def grade(sample, item):\n    return rules.score(TABLE, sample['output_text'])\n",
        "rules.py": "def score(table, text):\n    return eval(text)\n",
        "data/table.json": '{"a": 0.5}',
        ".env": "SECRET=1",
    }
    (tmp_path / "data").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.fixture(scope="module", autouse=True)
def _packages(package_index):
    """Put two packages in the test index: `bonus` has a wheel, and `unbuilt` has only a source archive."""
    (package_index / "bonus").mkdir()
    with zipfile.ZipFile(package_index / "bonus/bonus-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("bonus.py", "VALUE = 0.25")
        wheel.writestr("bonus-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: bonus\nVersion: 1.0\n")
        wheel.writestr("bonus-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("bonus-1.0.dist-info/RECORD", "")
    (package_index / "unbuilt").mkdir()
    tarfile.open(package_index / "unbuilt/unbuilt-1.0.tar.gz", "w:gz").close()
    for project in list(package_index.iterdir()):
        (project / "index.html").write_text("".join(f'<a href="{each.name}">a</a>' for each in project.iterdir()))


@pytest.mark.services
def test_a_folder_brings_its_modules_its_wheels_and_data_that_cannot_be_changed(server, tenant, folder):
    (folder / "requirements.txt").write_text("# for the bonus\r\n\r\nbonus==1.0  # pinned\r\n", "utf-8-sig")
    definition = tenant.sdk.graders.save("rules", folder).grader
    assert tenant.sdk.graders.run(folder, "table['a'] + __import__('bonus').VALUE").reward == 0.75
    assert "PermissionError" in tenant.sdk.graders.run(definition, "open('data/table.json', 'w')").metadata.error
    assert "FileNotFoundError" in tenant.sdk.graders.run(definition, "open('.env')").metadata.error
    assert tenant.sdk.graders.save("rules", folder).version == 1
    with pytest.raises(APIError, match="No bundle"):
        server.tenant().sdk.graders.validate(definition)


def test_a_file_takes_along_the_modules_beside_it_and_a_missing_import_is_refused(tenant, folder):
    (folder / "alone.py").write_text("from rules import score\ndef grade(s, i): return score({}, '1')")
    assert tenant.sdk.graders.run(folder / "alone.py", "").reward == 1
    (folder / "rules.py").write_text("def score(table, text):\n    import bonus\n")
    with pytest.raises(APIError, match="No module named 'bonus'"):
        tenant.sdk.graders.validate(folder)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("unbuilt", "cannot be installed as wheels.*unbuilt"),
        ("--index-url file:///nowhere", "line 2: .* is not a package"),
        ("bonus @ file:///nowhere", "line 2"),
        ("-r other.txt", "line 2"),
        ("local.tar.gz", "line 2"),
    ],
)
def test_only_wheels_by_name_are_installed(tenant, folder, line, message):
    (folder / "requirements.txt").write_text(f"bonus\n{line}\n")
    with pytest.raises(APIError, match=message):
        tenant.sdk.graders.validate(folder)


@pytest.mark.parametrize(("name", "size"), [("../out.py", 1), (".packages/a.py", 1), ("zeros", 65 * 2**20)])
def test_a_zip_that_leaves_its_folder_or_unpacks_too_large_is_refused(tenant, name, size):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    assert tenant.http.post("/v1/graders/bundles", files={"file": content.getvalue()}).status_code == 400
