import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gate.engine.records import Note, Run
from gate.engine.text import masked, possessive
from tests.support.records import on, run_of


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:hunter2@proxy:3128", "http://***@proxy:3128"),
        ("git+https://hunter2@host/a/b.git", "git+https://***@host/a/b.git"),
        ("https://hunter2:x-oauth-basic@host/a", "https://***@host/a"),
        ("redis://:hunter2@host", "redis://***@host"),
        ("http://me@corp.com:p@s/s#?hunter2@host/x", "http://***@host/x"),
        ("http://me:123/hunter2@host", "http://***@host"),
        ("export A='http://me:my hunter2@host' B=1", "export A='http://***@host' B=1"),
        ("http://a:hunter2@one,http://b:hunter2@two", "http://***@one,http://***@two"),
        ("curl -x me:hunter2@proxy:3128 x", "curl -x ***@proxy:3128 x"),
        ("proxy syntax in 'me:hun/t@er2@proxy.corp.com'", "proxy syntax in '***@proxy.corp.com'"),
        ("-DVIA=me:hunter2@10.0.0.1", "-DVIA=***@10.0.0.1"),
        ("https_proxy=me:hunter2@proxy make", "https_proxy=***@proxy make"),
        ("https_proxy=http://me:hunter2@proxy make", "https_proxy=http://***@proxy make"),
        ("with url: /simple/?access_token=hunter2&page=2 (", "with url: /simple/?access_token=***&page=2 ("),
        ("https://host/f?sv=1&sig=hunter2", "https://host/f?sv=1&sig=***"),
        ("https:/.../hunter2@host", "https:/.../***@host"),
        ("cannot reach http://me:hunt...", "cannot reach http://***..."),
        ("> Proxy-Authorization: Basic bWU6aHVudGVyMg==", "> Proxy-Authorization: Basic ***"),
    ],
)
def test_a_login_is_masked_and_the_rest_stays(text, shown):
    assert masked(text) == shown == masked(shown)


@pytest.mark.parametrize(
    "text",
    [
        "https://host:8080/simple failed; write to me@example.org",
        "https://host/a/b.git@main?tab=readme",
        "ssh://git@github.com/team/kernels git@github.com:team/kernels",
        "nvcr.io/cuda:12.6@sha256:0123456789abcdef",
        "out = x[:n]@w.T; npm:pkg@1.2.3; cuda:0@1410MHz",
        "attention[a?n_tokens=4&keys=2]",
        "http://localhost:8000...",
    ],
)
def test_text_with_no_login_stays_as_it_is(text):
    assert masked(text) == text


@given(
    st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=12).filter(
        lambda s: ":/" not in f":{s}"
    ),
    st.sampled_from(["http://me:{}@proxy:3128", "me:{}@proxy:3128", "me:{}@proxy"]),
)
def test_a_proxys_password_may_hold_any_character(odd, spelling):
    (device,) = on(env={"https_proxy": spelling.format(f"{odd}hunter2{odd}")})

    assert device.stack.env["https_proxy"] == spelling.replace("me:{}", "***")


def test_any_part_of_the_query_in_a_variable_may_be_a_token():
    (device,) = on(env={"MIRROR": "https://host/simple?t=hunter2", "FLAGS": "a?b=1"})

    assert device.stack.env == {"MIRROR": "https://host/simple?***", "FLAGS": "a?b=1"}


def test_a_record_is_masked_however_it_is_made():
    url = "https://me:hunter2@host"
    made = run_of({f"fetch[{url}]": "fail"}, devices=on(build_flags=f"-DFROM={url}"), setup=[f"curl {url}"])
    read = Run.model_validate_json(made.model_dump_json().replace("***", "me:hunter2"))
    copied = Note(kind="policy", message="").model_copy(update={"message": url})

    assert read == made
    assert "hunter2" not in made.model_dump_json() + copied.message


def test_a_possessive_repeat_keeps_nothing_of_a_repeat_that_failed():
    assert re.match(possessive("[a-z]*+@"), "me@host")[0] == "me@"
    assert re.match(possessive("(?!://)[^@]"), "a://b")[0] == "a"
