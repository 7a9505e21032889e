"""`lpadp list`."""

import lpadp
from lpadp.cli import options
from lpadp.cli.terminal import show_json


def list_instances(as_json: options.AsJson = False) -> None:
    """List the bundled instances."""
    instances = lpadp.bundled()
    if as_json:
        show_json({"instances": [{"name": n, "description": d} for n, d in instances.items()]})
    else:
        width = max(map(len, instances))
        print("\n".join(f"{name:{width}}  {text}" for name, text in instances.items()))
