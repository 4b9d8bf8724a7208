import re
from pathlib import Path

from docs import generate
from tunery.schemas.hyperparameters import Hyperparameters

ROOT = Path(__file__).parents[1]


def test_the_references_are_up_to_date():
    for path, text in generate.pages().items():
        assert path.read_text() == text, "run: make generate"


def test_every_hyperparameter_is_documented():
    page = (ROOT / "docs/training.md").read_text()
    assert [name for name in Hyperparameters.model_fields if f"`{name}`" not in page] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchors.count(anchor) == 1, (page.name, name, anchor)


def test_the_paths_in_the_developers_pages_exist():
    for name in ("architecture", "contributing"):
        for path in re.findall(r"`(\w+/[\w/.]*)`", (ROOT / f"docs/{name}.md").read_text()):
            assert (ROOT / path).exists() or (ROOT / "src/tunery" / path).exists(), (name, path)
