import json
import os
import zipfile
from pathlib import Path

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


def test_the_rows_beside_pytorch_join_the_report(tmp_path):
    card = {"name": "cuda", "software_adapter": True, "targets": [{"what": "earlier"}]}
    (report := tmp_path / "report").write_text(json.dumps({"backends": [card]}))
    script = Path(__file__).parents[2] / "benches/card.py"
    check.add_pytorchs_targets(["--report", str(report)], script, dict(os.environ))
    earlier, *rows = json.loads(report.read_text())["backends"][0]["targets"]
    assert earlier == {"what": "earlier"}
    assert [(row["value"] > 0, row["at_least"]) for row in rows] == [(True, 0.75), (True, 1.0)]
