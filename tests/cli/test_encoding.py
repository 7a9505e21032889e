"""Names that the output's encoding cannot hold."""

import os
import subprocess
import sys


def test_a_name_outside_the_code_page_is_escaped(tmp_path):
    path = tmp_path / "model.csv"
    rows = "state,action,next_state,probability,cost\nend,go,end,1,0\nŁódź,go,Łódź,1,1\n"
    path.write_text(rows, encoding="utf-8")
    command = [sys.executable, "-m", "lpadp", "solve", path, "--criterion=total"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "\\u0141ód\\u017a" in output.decode("cp1252")
