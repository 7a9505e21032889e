"""Methods that learn from simulated or observed transitions."""

from lpadp.learning.actors import SoftPolicy, actor_critic, gradient, policy_gradient
from lpadp.learning.beliefs import CorrelatedBeliefs, LocallyLinear, Monotone, Regressor
from lpadp.learning.evaluators import LSPE, LSTD, TD, MonteCarlo
from lpadp.learning.exploration import (
    boltzmann,
    epsilon_greedy,
    interval_estimation,
    max_bias,
    perturbed,
)
from lpadp.learning.horizon import finite_horizon, receding_horizon
from lpadp.learning.iteration import (
    fit_policy,
    policy_iteration,
    rollout_iteration,
    value_iteration,
)
from lpadp.learning.online import OnlineLearner
from lpadp.learning.steps import constant, harmonic, polynomial
from lpadp.learning.stopping import StoppingRule, fit_stopping
from lpadp.learning.stores import Linear, Store, Table
from lpadp.learning.tabular import q_learning, sarsa
from lpadp.learning.task import DivergenceError, Settings, Task, Walk
from lpadp.learning.training import Checkpoint, LearnedSolution, Snapshot, train

__all__ = [
    "LSPE",
    "LSTD",
    "TD",
    "Checkpoint",
    "CorrelatedBeliefs",
    "DivergenceError",
    "LearnedSolution",
    "Linear",
    "LocallyLinear",
    "Monotone",
    "MonteCarlo",
    "OnlineLearner",
    "Regressor",
    "Settings",
    "Snapshot",
    "SoftPolicy",
    "StoppingRule",
    "Store",
    "Table",
    "Task",
    "Walk",
    "actor_critic",
    "boltzmann",
    "constant",
    "epsilon_greedy",
    "finite_horizon",
    "fit_policy",
    "fit_stopping",
    "gradient",
    "harmonic",
    "interval_estimation",
    "max_bias",
    "perturbed",
    "policy_gradient",
    "policy_iteration",
    "polynomial",
    "q_learning",
    "receding_horizon",
    "rollout_iteration",
    "sarsa",
    "train",
    "value_iteration",
]
