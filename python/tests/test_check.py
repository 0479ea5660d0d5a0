import zipfile

import check
import pytest


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("--report out", "--backend cuda --backend wgpu"),
        ("--backend cuda:1", ""),
        ("--only tests --backend=cuda", ""),
    ],
)
def test_both_gpu_backends_are_named_unless_the_user_names_one(given, added, monkeypatch, tmp_path):
    (tmp_path / "wheels.txt").touch()
    zipfile.ZipFile(tmp_path / "tests.zip", "w").close()
    (tmp_path / "samebits").write_text(f'#!/bin/sh\necho "$@" >"{tmp_path}/words"\nexit 2\n')
    (tmp_path / "samebits").chmod(0o755)
    monkeypatch.setattr(check, "HERE", tmp_path)
    monkeypatch.setattr("sys.argv", ["check.py", *given.split()])
    assert check.check(tmp_path) == 2
    words = (tmp_path / "words").read_text().split()
    assert words[: words.index("--")] == f"check {added} {given}".split()
