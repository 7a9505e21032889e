"""A command's output files: checked before any long work, and never written over an input."""

import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from lpadp.runtime.extras import require_extra
from lpadp.runtime.files import check_outputs, overwritten_input

if TYPE_CHECKING:
    from lpadp.mdp.model import Model


class Outputs:
    def __init__(
        self, by_option: Mapping[str, str | None], instance: str | None, *read: str | None
    ) -> None:
        """Before the model is loaded: no output may replace its file, or another that is `read`."""
        self._by_option, self._has_moved_any = by_option, False
        if any(path is not None for path in by_option.values()):
            from lpadp.formats.instances import locate

            check_outputs(by_option, [instance and str(locate(instance)[0]), *read])
        if by_option.get("--report") is not None:
            require_extra("matplotlib")

    def check(self, model: "Model | None" = None) -> None:
        """Refuse any that a model has read. This one is tried first, since it may read lazily."""
        paths = filter(None, self._by_option.values())
        if model is not None and any(map(os.path.exists, paths)):
            from lpadp.study.sweeps.behaviour import behaviour_digest, users_code

            if users_code(model):
                behaviour_digest(model)
        check_outputs(self._by_option, ())

    def spared(self, path: str) -> str:
        """Where to write. If the model read this file during the work, a new one beside it."""
        if (lost := overwritten_input(path)) is None:
            return path
        given = Path(path)
        names = (given.with_stem(f"{given.stem}-{number}") for number in itertools.count(1))
        other = next(name for name in names if not os.path.lexists(name))
        print(f"error: the output would overwrite {lost}, so it goes to {other}", file=sys.stderr)
        self._has_moved_any = True
        return str(other)

    def exit_if_moved(self) -> None:
        if self._has_moved_any:
            raise typer.Exit(2)
