"""What a command checks about its files before any long work."""

from collections.abc import Mapping

from lpadp.mdp.extras import require_extra
from lpadp.mdp.files import check_outputs


def check_files(outputs: Mapping[str, str | None], instance: str | None, *read: str | None) -> None:
    """No output may replace the model, a data file that it names, or another file that is read."""
    if any(path is not None for path in outputs.values()):
        from lpadp.formats.instances import input_files

        check_outputs(outputs, [*(map(str, input_files(instance)) if instance else ()), *read])
    if outputs.get("--report") is not None:
        require_extra("matplotlib")
