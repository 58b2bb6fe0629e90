import pytest
from hypothesis import given
from hypothesis import strategies as st

from vgpud.core.units import GIB, MIB, format_size, parse_cores, parse_size, size_in_bytes
from vgpud.errors import UsageError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, 4 * GIB) for text in ("4Gi", "4GiB", "4gib", "4G", "4g", "4GB", "4096Mi", "4096")),
        (" 4 Gi ", 4 * GIB),
        ("1.5Gi", 1536 * MIB),
        ("0.25t", 256 * GIB),
        ("50%", 8 * GIB),
        ("12.5%", 2 * GIB),
        ("100%", 16 * GIB),
    ],
)
def test_sizes(text, expected):
    assert size_in_bytes(parse_size(text), 16 * GIB) == expected


@pytest.mark.parametrize(
    "text",
    ["", "Gi", "-1", "0", "0Gi", "1.5", "4X", "4Gii", "1,5Gi", "1e3", "nan", "0%", "101%", "4B",
     "\N{ARABIC-INDIC DIGIT FOUR}Gi", "9" * 5000, "9999Ti", "1k"],
)  # fmt: skip
def test_wrong_sizes_are_named_with_the_accepted_form(text):
    with pytest.raises(UsageError, match="use ") as refusal:
        parse_size(text)
    assert repr(text)[:20] in str(refusal.value)
    assert len(str(refusal.value)) < 200


@pytest.mark.parametrize(("text", "expected"), [("30", 30), ("30%", 30), ("0", 0), ("100", 100)])
def test_shares(text, expected):
    assert parse_cores(text) == expected


@pytest.mark.parametrize("text", ["", "0.3", "101", "-5", "thirty", "30%%", "3 0"])
def test_wrong_shares(text):
    with pytest.raises(UsageError, match="30 or 30%"):
        parse_cores(text)


@given(st.integers(MIB, 1 << 45))
def test_a_size_shown_as_free_can_be_asked_for(count):
    assert 0.99 * count <= parse_size(format_size(count)).count <= count
