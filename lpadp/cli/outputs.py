"""A command's output files: checked before any long work, and never written over an input."""

import itertools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from lpadp.runtime.extras import require_extra
from lpadp.runtime.files import check_outputs, overwritten_input

if TYPE_CHECKING:
    from lpadp.mdp.model import Model


@dataclass
class Outputs:
    by_option: Mapping[str, str | None]
    any_moved: bool = False

    def check(self, model: "Model | None" = None) -> None:
        """Refuse any that a model has read. This one is tried first, since it may read lazily."""
        paths = filter(None, self.by_option.values())
        if model is not None and any(map(os.path.exists, paths)):
            from lpadp.study.sweeps.behaviour import behaviour_digest, users_code

            if users_code(model):
                behaviour_digest(model)
        check_outputs(self.by_option, ())

    def spared(self, path: str) -> str:
        """Where to write. If the model read this file during the work, a new one beside it."""
        if (lost := overwritten_input(path)) is None:
            return path
        given = Path(path)
        names = (given.with_stem(f"{given.stem}-{number}") for number in itertools.count(1))
        other = next(name for name in names if not os.path.lexists(name))
        print(f"error: the output would overwrite {lost}, so it goes to {other}", file=sys.stderr)
        self.any_moved = True
        return str(other)

    def exit_if_moved(self) -> None:
        if self.any_moved:
            raise typer.Exit(2)


def check_files(
    outputs: Mapping[str, str | None], instance: str | None, *read: str | None
) -> Outputs:
    """Before the model is loaded: no output may replace its file, or another that is read."""
    if any(path is not None for path in outputs.values()):
        from lpadp.formats.instances import locate

        check_outputs(outputs, [instance and str(locate(instance)[0]), *read])
    if outputs.get("--report") is not None:
        require_extra("matplotlib")
    return Outputs(outputs)
