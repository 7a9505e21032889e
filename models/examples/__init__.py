"""The worked examples and exercises of Powell's chapter 17, each short enough to copy from."""

from lpadp.models.examples.blood import BloodManagement
from lpadp.models.examples.exercises import Budgeting, Inventory, LoseTicTacToe, exploration_trap
from lpadp.models.examples.simulated import AmericanPut, AssetSelling, NomadicTrucker, ShortestPath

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
