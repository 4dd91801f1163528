import pytest

from pgmcli.errors import InputError
from pgmcli.text import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "x,y\r\n1,2\r\n", "$\\alpha$: Tromsø\n", "1,2: µm\n((((: ±\nÅ: $\\a$\n"]
)
def test_decode_round_trips_encoded_text(text, encoding):
    assert decode_text(text.encode(encoding), "f") == text


def test_non_ascii_character_at_end_of_large_file_is_decoded():
    text = "1.25,3.5\n" * 1_200_000 + "Tromsø\n"
    for encoding in ("utf-8", "cp1252"):
        assert decode_text(text.encode(encoding), "f").endswith("5\nTromsø\n")


def test_binary_input_is_rejected():
    with pytest.raises(InputError, match=r"f\.csv: error: `f\.csv` is not text"):
        decode_text(b"\x81\x8d\x8f\x90\xff", "f.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("label", ["Tromsø", "Zürich", "µ", "°C", "±", "€", "São Paulo"])
def test_single_non_ascii_label_in_numeric_csv_is_decoded(label, encoding):
    for row_count in (2, 3000):
        rows = "0.25,17\n" * row_count
        for text in (f"{label},y\n{rows}", f"x,y\n{rows}1,{label}"):
            assert decode_text(text.encode(encoding), "f") == text


@pytest.mark.parametrize("text", ["x,y\n±,1\n", "# coding: cp1252\nø", "a: +AGE-\n", "MZ,DZ\nø,1\n", "東京"])
def test_valid_utf8_is_decoded_as_utf8(text):
    assert decode_text(text.encode(), "f") == text
