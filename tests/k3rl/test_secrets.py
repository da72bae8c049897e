import logging

import pytest

from k3rl import secrets


@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"api_key": "hunter2"}},
        {"domains.a.options.HF_TOKEN": "hunter2"},
        {"mix": [{"headers": {"Authorization": "Bearer hunter2"}}]},
        {"credentials": {"id": "hunter2"}},
        {"url": "https://me:hunter2@judge.invalid/v1"},
        {"url": "postgresql://me:a@hunter2@store.invalid/db"},
        {"url": "https://judge.invalid/v1?model=a&api-key=hunter2"},
        {"url": "https://bucket.invalid/a?X-Amz-Signature=hunter2"},
    ],
)
def test_a_secret_is_hidden_wherever_settings_hold_it(settings):
    assert "hunter2" not in str(secrets.hide(settings)) and secrets.HIDDEN in str(secrets.hide(settings))


def test_ordinary_settings_are_left_alone():
    plain = {"max_tokens": 5, "key_variable": "K3RL_API_KEY", "tokenizer": "a/b", "url": "https://a.invalid/@b?n=1"}
    assert secrets.hide(plain) == plain


def test_the_log_loses_secrets_of_the_environment_and_of_the_settings(monkeypatch, caplog):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    monkeypatch.setattr(secrets, "_remembered", set())
    monkeypatch.setattr(caplog.handler, "filters", [])
    secrets.guard({"options.password": "from-the-recipe"})
    logging.warning("%s refused", "from-the-environment", exc_info=ValueError("from-the-recipe"))
    assert "*** refused" in caplog.text and "ValueError: ***" in caplog.text and "from-the" not in caplog.text
