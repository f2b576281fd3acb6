from random import Random

import pytest

from dagdispatch.worker.masking import Masker, Secrets

VARIABLES = {"A_TOKEN": "abababc", "B_SECRET": "abababcab", "DB": "pg://me:p%40ssword@host"}


@pytest.mark.parametrize("seed", range(20))
def test_how_a_stream_is_cut_into_writes_does_not_matter(seed):
    random, secrets = Random(seed), Secrets(VARIABLES, [])
    text = "".join(random.choices(["ab", "c", "abababc", "p@ssword", " "], k=200))
    masker, rest, masked = Masker(secrets), text.encode(), b""
    while rest:
        size = random.randint(1, 12)
        masked, rest = masked + masker.feed(rest[:size]), rest[size:]
    expected = text.replace("abababcab", "${{ env.B_SECRET }}")
    expected = expected.replace("abababc", "${{ env.A_TOKEN }}")
    assert (masked + masker.feed(b"", last=True)).decode() == expected.replace(
        "p@ssword", "[the password in DB]"
    )


@pytest.mark.parametrize(
    ("name", "hidden"),
    [
        *(
            (name, True)
            for name in ("GITHUB_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "X_KEY")
        ),
        *(
            (name, False)
            for name in ("TOKENIZERS_PARALLELISM", "PWD", "TOKEN_FILE", "SSH_AUTH_SOCK")
        ),
    ],
)
def test_variables_named_like_secrets_are_hidden(name, hidden):
    assert (Secrets({name: "a value"}, []).mask("a value") != "a value") == hidden
