import json
from pathlib import Path

import pytest

from forelens.questions.question_set import load_questions


@pytest.fixture
def load(tmp_path):
    """Write text, bytes or JSON Lines records to a file of this name, and load it."""

    def write_and_load(name, content, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_questions(path, **options)

    return write_and_load


@pytest.fixture
def public_data():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder
