"""Sizes and times written as text."""

import pytest

from hpccoll.config.values import parse_seconds, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8", 8),
        ("8 B", 8),
        ("64M", 64 * 2**20),
        ("64k", 64 * 2**10),
        ("1.5 KiB", 1536),
        ("1\N{NO-BREAK SPACE}mib", 2**20),
        (" 2G\r", 2**31),
        ("1 KB", 1000),
        ("1.1MB", 1_100_000),
        ("1_048_576", 2**20),
        ("1e6", 10**6),
        (str(2**53 + 1), 2**53 + 1),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "M", "-1", "1.5", "0.1K", "1,024", "1 024", "8 bits", "nan"])
def test_a_bad_size_is_quoted(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2.5", 2.5),
        ("30S", 30.0),
        ("700ms", 0.7),
        ("50\N{MICRO SIGN}s", 5e-5),
        ("5m", 300.0),
        ("5 Minutes", 300.0),
        (".5h", 1800.0),
    ],
)
def test_times(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["s", "-1s", "1,5s", "30:00", "1 MiB", "1e999999999"])
def test_a_bad_time_is_quoted(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_seconds(text)
