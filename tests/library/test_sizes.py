import pytest

from kvtide._sizes import Size, format_size

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("24GiB", 24 * GIB),
        ("24 GB", 24 * 10**9),
        ("24g", 24 * GIB),
        ("24Gi", 24 * GIB),
        (" 1.5G ", 3 * GIB // 2),
        (".5t", 512 * GIB),
        ("512mib", GIB // 2),
        ("4.35kB", 4350),
        ("50%", 500),
        ("12.55 %", 125),
        ("100%", 1000),
        ("4096", 4096),
        ("7 B", 7),
        (2**53 + 1, 2**53 + 1),
        (0, 0),
    ],
)
def test_sizes_read_as_people_type_them(text, expected):
    assert Size.parse(text).bytes(of_total=1000) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[(it, "not a size") for it in ["", "GiB", "-1g", -1, "1e9", "nan", "1,5g", True, None]],
        ("24 gigs", "like 24GiB"),
        ("\x1b[2J", r"'\\x1b\[2J' is not"),
        ("101%", "more than 100%"),
        (0.5, "add a unit"),
        ("9999999999TiB", "too large"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Size.parse(text)


@pytest.mark.parametrize("text", ["0 B", "1000 B", "1 KiB", "1.25 GiB", "100 GiB", "2048 TiB"])
def test_a_printed_size_reads_back(text):
    assert format_size(Size.parse(text).bytes(0)) == text


def test_rounding_up_moves_to_the_next_unit():
    assert format_size(GIB - 1) == "1 GiB"
