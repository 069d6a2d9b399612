import pytest

from patchwire.errors import FailedPrecondition
from patchwire.internal.credentials import read_tokens


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (file := tmp_path / "tokens").write_text("old \n\n# Zoë made this one…\nnew", encoding, newline=newline)
    assert read_tokens("given", file) == ("given", "old", "new")


@pytest.mark.parametrize("line", [b"Bearer s3cret", b"s3cret # new", b"s3cr\xe9t", "s3cret".encode("utf-16-le")])
def test_a_bad_token_is_named_by_its_line_and_not_repeated(tmp_path, line):
    (file := tmp_path / "tokens").write_bytes(b"good\r\n\r\n" + line)
    with pytest.raises(FailedPrecondition) as caught:
        read_tokens(None, file)
    assert str(caught.value) == f"the token on line 3 of {file} must be printable ASCII with no spaces"
