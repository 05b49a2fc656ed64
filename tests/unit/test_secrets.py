"""What counts as a secret, and how it is masked."""

import pytest
from helpers import NUMPY_APP, config_of, edited_copy, specs_of

from fltest._base.secrets import is_secret, masked, shown_value
from fltest.cli import main
from fltest.config.spec import app_settings, effective_settings
from fltest.testing.pitfalls import find_pitfalls


@pytest.mark.parametrize(
    "name", ["api-token", "hf_token", "wandb.api-key", "DB_PASSWORD", "clientSecret", "apikey", "auth", "token2"]
)
def test_a_name_shows_a_secret(name):
    assert is_secret(name, "hunter2")
    assert not is_secret(name, "") and not is_secret(name, True)


@pytest.mark.parametrize(
    "name", ["max-tokens", "tokenizer", "pad-token", "eos_token", "weighted-by-key", "token-file", "author", "PWD"]
)
def test_an_ordinary_setting_stays_as_it_is(name):
    assert shown_value(name, "num-examples") is None


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("lr=0.1 api-token=abc epochs=2", "lr=0.1 api-token=*** epochs=2"),
        ("password='two words' lr=1", "password=*** lr=1"),
        ("--run-config=token=abc", "--run-config=token=***"),
        ("client.py --hf-token abc --lr 1", "client.py --hf-token *** --lr 1"),
        ("{'lr': 1, 'api-key': 'abc'}", "{'lr': 1, 'api-key': ***}"),
        ("uri=postgres://me:p@ss@db/runs", "uri=postgres://me:***@db/runs"),
        ("https://host/data?sig=abc&part=1", "https://host/data?sig=***&part=1"),
        (f"login hf_{'aB3' * 10} done", "login *** done"),
        ("wandb-key=0123456789abcdef0123 sort-key=loss", "wandb-key=*** sort-key=loss"),
        ("sk-learn-model-selection-example, max-tokens=128", "sk-learn-model-selection-example, max-tokens=128"),
    ],
)
def test_a_text_is_masked_by_what_it_shows(text, shown):
    assert masked(text) == shown


def test_a_known_secret_is_masked_however_it_is_quoted():
    secret = 'a b\\c"d\nsecond line'
    assert masked(f"{secret!r} a%20b%5Cc%22d%0Asecond%20line; {secret}", [secret]) == "'***' ***; ***"


def test_a_spec_shows_no_secret_and_two_secrets_are_two_cells(tmp_path):
    app = edited_copy(NUMPY_APP, tmp_path / "app", {"pyproject.toml": {"lr = 0.2": "lr = 0.2\ntoken = ''"}})
    keys = {"runs": [{"app": str(app), "run_config": {"token": ["first-one", "second-one"]}}, {"attacks": []}]}
    specs = [spec for spec in specs_of(**keys) if spec.app]
    assert [app_settings(spec)["token"] for spec in specs] == ["first-one", "second-one"]
    assert len({spec.run_id for spec in specs}) == 2
    shown = [[spec.model_dump_json(), spec, effective_settings(spec)] for spec in specs]
    assert "-one" not in f"{shown} {find_pitfalls(config_of(**keys), specs_of(**keys))}"


def test_a_mistyped_command_does_not_repeat_a_secret(capsys):
    with pytest.raises(SystemExit):
        main(["audit", "app", "--runconfig", "token=hunter2"])
    assert "token=***" in capsys.readouterr().err
