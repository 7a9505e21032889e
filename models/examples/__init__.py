"""The worked examples and exercises of Powell's chapter 17, each short enough to copy from."""

from lpadp.models.examples.blood import BloodManagement
from lpadp.models.examples.exercises import Budgeting, Inventory, LoseTicTacToe, exploration_trap
from lpadp.models.examples.routes import NomadicTrucker, ShortestPath
from lpadp.models.examples.stopping import AmericanPut, AssetSelling

__all__ = [
    "AmericanPut",
    "AssetSelling",
    "BloodManagement",
    "Budgeting",
    "Inventory",
    "LoseTicTacToe",
    "NomadicTrucker",
    "ShortestPath",
    "exploration_trap",
]
