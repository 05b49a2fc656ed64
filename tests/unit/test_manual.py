"""The manual and the examples say what the code does."""

import importlib
import re
import shutil

import generate
import pytest
from helpers import EXAMPLES, ROOT

from fltest.attacks import ATTACKS
from fltest.config.hunts import FEATURES
from fltest.config.project import Project
from fltest.config.schema import json_schema
from fltest.core.config import load_config
from fltest.core.orchestrator import expand_run_specs
from fltest.defenses import DEFENSES
from fltest.strategies import STRATEGIES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{place}": block
    for page in PAGES
    for place, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
}


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.parametrize("file", sorted((ROOT / "config").rglob("*.yaml")), ids=lambda file: file.name)
def test_an_example_loads(file):
    assert expand_run_specs(load_config(file))


@pytest.mark.parametrize("block", BLOCKS)
def test_a_yaml_block_loads(block, tmp_path):
    (tmp_path / "my_models.py").write_bytes((EXAMPLES / "own_code" / "my_models.py").read_bytes())
    shutil.copy(EXAMPLES / "data" / "patients.csv", tmp_path)
    shutil.copytree(EXAMPLES / "apps", tmp_path, dirs_exist_ok=True)
    (tmp_path / "block.yaml").write_text(BLOCKS[block])
    assert expand_run_specs(load_config(tmp_path / "block.yaml"))


@pytest.mark.parametrize("name", ["causes.md", "commands.md", "configuration.md", "findings.md"])
def test_the_generated_tables_are_the_codes(name):
    emptied = re.sub(r"(<!-- generated: .*? -->\n).*?(?=<!-- end)", r"\1", page(name), flags=re.DOTALL)
    assert emptied != page(name) == generate.filled(emptied), "run `make format`"


def test_every_key_of_a_config_is_documented():
    assert [key for key in json_schema()["properties"] if f"`{key}`" not in page("configuration.md")] == []


@pytest.mark.parametrize(
    ("name", "catalog"), [("strategies.md", STRATEGIES), ("attacks-and-defenses.md", ATTACKS | DEFENSES)]
)
def test_every_choice_and_parameter_is_documented(name, catalog):
    documented = page(name) + page("strategies.md") + page("asynchronous.md")
    words = [word for choice, params in catalog.items() for word in (choice, *params.model_fields)]
    assert [word for word in words if f"`{word}`" not in documented] == []


def test_the_tables_keys_are_documented():
    text = page("gate.md").replace("testing.", "")
    assert [key for key in Project.model_fields if f"`{key.replace('_', '-')}`" not in text] == []


def test_links_from_outside_the_site_lead_somewhere():
    for source in (ROOT / "README.md", ROOT / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", source.read_text()):
            target = source.parent / file
            assert target.exists(), (source, file)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), (source, anchor)


def test_the_public_names_are_the_documented_ones():
    rows = re.findall(r"^\| `(fltest[\w.]*)` \| (.*) \|$", page("architecture.md"), re.MULTILINE)
    assert len(rows) == 4
    for name, listed in rows:
        module = importlib.import_module(name)
        assert sorted(re.findall(r"`(\w+)`", listed)) == sorted(module.__all__)
        assert all(hasattr(module, public) for public in module.__all__)


def test_every_feature_of_a_hunt_is_documented():
    assert [name for name in FEATURES if f"`{name}`" not in page("hunting.md")] == []
