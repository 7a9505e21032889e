"""The checks behind `--report`."""

import os

from lpadp.mdp.errors import InputError
from lpadp.mdp.extras import require_extra
from lpadp.mdp.files import check_writable


def check_report(path: str | None, *others: str | None) -> None:
    """Refuse before the solve what would fail after it, or replace one of the other files."""
    if path is None:
        return
    require_extra("matplotlib")
    target = check_writable(path)
    for other in filter(None, others):
        if target.exists() and os.path.exists(other) and target.samefile(other):
            raise InputError(f"--report would overwrite {other}")
