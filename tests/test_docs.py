import re
from pathlib import Path

from tunery.core.settings import Settings
from tunery.schemas.hyperparameters import Hyperparameters

ROOT = Path(__file__).parents[1]


def test_every_setting_is_documented_with_its_default():
    documented = dict(
        re.findall(r"^\| `TUNERY_(\w+)` \| `?([^`|]*?)`? \|", (ROOT / "docs/operating.md").read_text(), re.M)
    )
    defaults = {
        name.upper(): "" if f.default is None else str(f.default).lower() for name, f in Settings.model_fields.items()
    }
    assert documented == defaults


def test_every_hyperparameter_is_documented():
    page = (ROOT / "docs/training.md").read_text()
    assert [name for name in Hyperparameters.model_fields if f"`{name}`" not in page] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
