import pytest

from bayes_cardio import tables


@pytest.fixture
def read_text(tmp_path):
    """A function that writes text to ``t.csv``, with its line endings unchanged, and reads it."""

    def write_and_read(text):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return tables.read(tmp_path / "t.csv")

    return write_and_read
