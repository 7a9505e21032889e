"""The learning methods, against exact solutions of small problems."""

import itertools

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

import lpadp
from lpadp import learning
from lpadp.aggregation import Hard
from lpadp.basis import Polynomial
from lpadp.learning import LSPE, LSTD, TD, constant, epsilon_greedy, harmonic
from lpadp.mdp.criterion import Criterion
from lpadp.models.examples import AssetSelling

NAMES = ["avi", "q-learning", "sarsa", "api-td", "api-lstd", "api-lspe"]
NAMES += ["actor-critic", "policy-gradient", "rollout"]
P, COSTS = reference.random_arrays(0)
MODEL = lpadp.TabularMDP(P, COSTS, discount=0.8)
OPTIMAL = reference.optimal_values(P, COSTS, 0.8)
RANDOM_CHAIN = P.mean(axis=1, where=COSTS[:, :, None] < np.inf)
RANDOM_COSTS = COSTS.mean(axis=1, where=np.inf > COSTS)


def gap_closed(model, solution):
    """The share of the way from the random to the optimal policy, by backward induction."""
    count, usable = model.state_count, model.costs < np.inf
    moves = model.transition_matrix.toarray().reshape(count, -1, count)
    states = np.arange(count)
    chance = found = best = model.sign * model.terminal(states[:, None])
    for t in reversed(range(model.horizon or 150)):
        chance, found, best = (
            model.costs + model.discount * moves @ v for v in (chance, found, best)
        )
        chance, best = chance.mean(axis=1, where=usable), best.min(axis=1)
        found = found[states, solution.policy(states, t)]
    return ((chance - found) / (chance - best))[0]


def sparse_arrays(states=20, actions=3):
    """Each action has two next states, so that the myopic policy is poor."""
    rng = np.random.default_rng(4)
    moves = np.eye(states)[rng.integers(states, size=(2, states, actions))].mean(axis=0)
    return moves, rng.random((states, actions))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"horizon": 4, "terminal": range(20)}])
def test_each_named_method_closes_the_gap(name, criterion):
    moves, rewards = sparse_arrays()
    model = lpadp.TabularMDP(moves, rewards=rewards, **criterion)
    short = {"length": 10} if "discount" in criterion else {}
    solution = lpadp.solve(
        model, name, iterations=80 if name == "sarsa" else 15, runs=1024, **short
    )
    assert (solution.method, solution.status, solution.bound) == (name, "iteration_limit", None)
    assert gap_closed(model, solution) > 0.95


@pytest.mark.parametrize("name", ["avi", "q-learning", "api-lstd", "actor-critic"])
def test_total_cost_ends_at_the_absorbing_state(name):
    moves, costs = reference.ending_arrays(1)
    model = lpadp.TabularMDP(moves, costs, criterion="total")
    solution = lpadp.solve(model, name, iterations=12)
    assert solution.values == pytest.approx(
        reference.optimal_values(moves, costs, 1), rel=0.2, abs=0.05
    )


@pytest.mark.parametrize("double", [False, True])
def test_q_learning_finds_the_optimal_factors(double):
    solution = learning.q_learning(MODEL, double=double, iterations=10)
    actions, factors = solution.value.factors([2])
    assert factors == pytest.approx((COSTS + 0.8 * P @ OPTIMAL)[2, actions[:, 0]], abs=0.2)
    assert solution.values == pytest.approx(OPTIMAL, abs=0.15)


def test_sarsa_values_the_policy_that_explores():
    solution = learning.sarsa(MODEL, exploration=epsilon_greedy(1), iterations=10)
    chance = np.linalg.solve(np.eye(8) - 0.8 * RANDOM_CHAIN, RANDOM_COSTS)
    assert solution.values == pytest.approx((COSTS + 0.8 * P @ chance).min(axis=1), abs=0.3)


def test_q_learning_adds_up_the_parts_of_a_decision_and_grows_its_table():
    queues = [
        {"name": "a", "server": "A", "arrival_rate": 0.2, "service_rate": 0.3, "next": "b"},
        {"name": "b", "server": "B", "service_rate": 0.3, "holding_cost": 2.0},
    ]
    model = lpadp.models.QueueingNetwork([q | {"capacity": 49} for q in queues], discount=0.7)
    solution = learning.q_learning(model, starts=model.box.states(), length=4, iterations=40)
    first, second = np.indices((50, 50))
    values = np.zeros((50, 50))
    for _ in range(60):  # Each server works or idles, whichever is better.
        arrival = values[np.minimum(first + 1, 49), second] - values
        passed = np.where(second < 49, values[first - 1, (second + 1) % 50] - values, 0)
        left = values[first, second - 1] - values
        services = np.minimum(passed, 0) * (first > 0) + np.minimum(left, 0) * (second > 0)
        values = first + 2 * second + 0.7 * (values + (0.2 * arrival + 0.3 * services) / 0.8)
    states = np.array([[1, 1], [3, 0], [20, 30]])
    assert solution.value(states) == pytest.approx(values[tuple(states.T)], rel=0.05)


def test_q_learning_on_an_aggregate_model_solves_the_reduced_model():
    groups = np.arange(8) // 3
    belongs = np.eye(3)[groups]
    moves = np.einsum("sm,san,nk->mak", belongs / belongs.sum(axis=0), P, belongs)
    costs = np.array([COSTS[groups == group].mean(axis=0) for group in range(3)])
    solution = learning.q_learning(MODEL, Hard(groups), iterations=8, runs=1024)
    assert solution.values == pytest.approx(
        reference.optimal_values(moves, costs, 0.8)[groups], abs=0.25
    )


def curved(states):
    return np.column_stack([np.ones(len(states)), np.cos(states[:, 0])])


def projected_solution(trace):
    """Of Φᵀ D (I − λγP)⁻¹ (c − (I − γP) Φ w) = 0, under action 0."""
    chain, features = 0.8 * P[:, 0], curved(np.arange(8)[:, None])
    weigh = features.T * reference.stationary(P[:, 0]) @ np.linalg.inv(np.eye(8) - trace * chain)
    return np.linalg.solve(weigh @ (features - chain @ features), weigh @ COSTS[:, 0])


@pytest.fixture(scope="module")
def path():
    rng, ends = np.random.default_rng(0), P[:, 0].cumsum(axis=1)
    states = [rng.choice(8, 1000, p=reference.stationary(P[:, 0]))]
    for _ in range(500):
        states.append((rng.random((1000, 1)) > ends[states[-1]]).sum(axis=1))
    return [(curved(each[:, None]), COSTS[each, 0]) for each in states]


@pytest.mark.parametrize("kind", [TD, LSTD, LSPE])
@pytest.mark.parametrize("incremental", [False, True])
def test_temporal_differences_reach_the_projected_equations_solution(path, kind, incremental):
    assert abs(projected_solution(0) - projected_solution(1))[1] > 0.1
    for trace in (0, 0.5, 0.9, 1):
        estimator = kind(trace, incremental).start([0, 0])
        for (here, costs), (after, _) in itertools.pairwise(path):
            estimator.observe(here, costs, after, 0.8)
        assert estimator.weights == pytest.approx(projected_solution(trace), rel=0.01, abs=0.03)


@pytest.mark.parametrize(("evaluator", "trace"), [(LSTD(0), 0), (learning.MonteCarlo(), 1)])
def test_fitting_a_policy_by_simulation(evaluator, trace):
    fit = learning.fit_policy(MODEL, lambda x: 0 * x, curved, evaluator, runs=500, length=600)
    assert fit.weights == pytest.approx(projected_solution(trace), abs=0.08)


@given(st.integers(0, 100))
def test_incremental_lstd_is_the_chapters_recursion(seed):
    rng = np.random.default_rng(seed)
    features, costs = rng.normal(size=(31, 3)), rng.normal(size=30)
    estimator, weights, inverse = LSTD(0, True).start(np.zeros(3)), np.zeros(3), 1e7 * np.eye(3)
    for here, after, cost in zip(features, features[1:], costs, strict=False):
        change, gain = here - 0.5 * after, inverse @ here
        weights = weights + (cost - change @ weights) * gain / (1 + change @ gain)
        inverse = inverse - np.outer(gain, change @ inverse) / (1 + change @ gain)
        estimator.observe(here, cost, after, 0.5)
    assert estimator.weights == pytest.approx(weights, abs=1e-3)


@pytest.mark.parametrize("basis", [None, Polynomial(1)])
def test_the_policy_gradient_matches_finite_differences(basis):
    moves, rewards = sparse_arrays(4, 2)
    model = lpadp.TabularMDP(moves, rewards=rewards, discount=0.6)
    policy = learning.SoftPolicy(model, basis)
    policy.weights += np.random.default_rng(0).normal(size=policy.weights.shape) / 2
    estimate, centre = learning.gradient(policy, 20_000), policy.weights

    def exact(change):
        policy.weights = centre + change
        shares = policy.probabilities(range(4))
        chain = np.einsum("sa,san->sn", shares, moves)
        return np.linalg.solve(np.eye(4) - 0.6 * chain, (shares * rewards).sum(axis=1))[0]

    slopes = np.array([(exact(h) - exact(-h)) / 2e-5 for h in 1e-5 * np.eye(centre.size)])
    assert (abs(estimate.mean[0] - slopes) <= 2 * estimate.half_width[0] + 1e-6).all()
    assert estimate.half_width.max() < 0.1 * abs(slopes).max()


class Bandits(lpadp.SampledModel):
    """Many separate copies of: wait, then pull one of ten arms that pay N(0, 1)."""

    sense, start, criterion = "max", np.zeros(1, np.int64), Criterion.of(horizon=2)

    def menu(self, states, t):
        arms = 10 if t else 1
        return np.full(len(states), arms), np.tile(np.arange(arms), len(states))[:, None]

    def noise(self, rng, count, t):
        return t * rng.normal(size=count)

    def step(self, states, actions, noise, t):
        return states, noise


def test_q_learning_has_clarks_bias_and_double_q_learning_has_none():
    copies = np.arange(200)
    options = {"step": constant(0.1), "exploration": epsilon_greedy(1), "starts": copies}
    plain, double = (
        learning.q_learning(Bandits(), double=double, runs=4000, iterations=30, **options)
        for double in (False, True)
    )
    clark = learning.max_bias(np.zeros(10), (0.1 / 1.9) ** 0.5)
    assert plain.value(copies).mean() == pytest.approx(clark, rel=0.1)
    assert abs(double.value(copies).mean()) < 0.15 * clark


@given(st.lists(st.tuples(st.floats(-2, 2), st.floats(0.5, 2)), min_size=1, max_size=6))
def test_clarks_estimate_is_near_the_simulated_bias(pairs):
    means, deviations = np.array(pairs).T
    best = np.random.default_rng(0).normal(means, deviations, (40_000, len(pairs))).max(axis=1)
    assert learning.max_bias(means, deviations) == pytest.approx(
        best.mean() - means.max(), abs=0.08
    )


class Means:
    def fit(self, points, targets):
        self.table = np.bincount(points[:, 0], targets, 8) / np.bincount(
            points[:, 0], None, 8
        ).clip(1)

    def predict(self, points):
        return self.table[points[:, 0]]


@pytest.mark.parametrize(
    "store",
    [
        Polynomial(7),
        learning.CorrelatedBeliefs(
            range(8), 10 * 0.5 ** abs(np.subtract.outer(*[range(8)] * 2)), 1
        ),
        learning.Monotone([8], 0, harmonic(20)),
        learning.LocallyLinear(lambda x: x // 2),
        Means(),
    ],
    ids=lambda store: type(store).__name__,
)
def test_every_store_plugs_into_the_loops(store):
    solution = learning.value_iteration(MODEL, store, iterations=4)
    assert solution.values == pytest.approx(OPTIMAL, abs=0.25)
    for options in ({"evaluator": learning.MonteCarlo()}, {"optimistic": True}):
        solution = learning.policy_iteration(MODEL, store, iterations=6, **options)
        assert gap_closed(MODEL, solution) > 0.95


@given(st.integers(0, 100))
def test_stores_keep_their_promises(seed):
    rng = np.random.default_rng(seed)
    points, targets = rng.integers(4, size=(12, 2)), rng.normal(size=12)
    stores = learning.Monotone((4, 4), (1, -1)), learning.Linear(Polynomial(1), constant(0.2))
    covariance = np.eye(4) + 1
    belief = learning.CorrelatedBeliefs(range(4), covariance, 0.5, forgetting=0)
    for row in range(12):
        belief.update(points[row : row + 1, :1], targets[row : row + 1])
        for store in stores:
            store.update(points[row : row + 1], targets[row : row + 1])
    assert (np.diff(stores[0].table, axis=0) >= 0).all() and (np.diff(stores[0].table) <= 0).all()
    roots = np.sqrt(0.8 ** np.arange(12)[::-1] * np.append(1, np.full(11, 0.2)))
    fitted = np.linalg.lstsq(roots[:, None] * Polynomial(1)(points), roots * targets)[0]
    assert stores[1].weights == pytest.approx(fitted, abs=1e-5)
    seen = np.eye(4)[points[:, 0]]
    precision = np.linalg.inv(covariance) + seen.T @ seen / 0.5
    assert belief.means == pytest.approx(np.linalg.solve(precision, seen.T @ targets / 0.5))


def test_step_sizes():
    sizes = constant(0.2), harmonic(10), learning.polynomial(0.5)
    assert [size.at(16) for size in sizes] == pytest.approx([0.2, 10 / 25, 1 / 4])


def test_divergence_is_reported():
    """Tsitsiklis and Van Roy's two states: fitting w × (1, 2) at state 0 alone nearly doubles w."""
    model = lpadp.TabularMDP(np.array([[[0, 1.0]], [[0, 1.0]]]), [[1], [0]], discount=0.99)
    with pytest.raises(learning.DivergenceError, match="diverged"):
        learning.value_iteration(model, lambda x: 1.0 + x, starts="start", length=1, runs=1)


def test_learning_curves_show_what_exploring_costs():
    solution = learning.q_learning(MODEL, exploration=epsilon_greedy(1), length=500, iterations=4)
    last, chance = solution.curve[-1], reference.stationary(RANDOM_CHAIN) @ RANDOM_COSTS
    assert last.cumulative / last.steps == pytest.approx(chance, rel=0.02)
    assert abs(last.final - OPTIMAL[0]) < 2 * last.half_width
    assert [point.iterations for point in solution.curve] == [1, 2, 3, 4]


def test_limits_and_ctrl_c_return_the_best_so_far():
    def interrupt(progress):
        raise KeyboardInterrupt

    hurried = learning.policy_iteration(MODEL, time_limit=1e-6)
    stopped = learning.policy_iteration(MODEL, progress=interrupt)
    assert (hurried.status, stopped.status) == ("time_limit", "interrupted")
    assert hurried.values == pytest.approx(stopped.values)
    assert gap_closed(MODEL, stopped) > 0.8


def test_online_traces_follow_equation_17_21():
    learner = learning.OnlineLearner(["go"], discount=1, trace=0.5, step=constant(0.1), sense="max")
    for state, reward in enumerate([1, 2, 4]):
        learner.observe(state, "go", reward, state + 1, ended=state == 2)
    assert [learner.value(state) for state in range(3)] == pytest.approx([0.3, 0.4, 0.4])
    assert learner.cumulative == 7


def test_online_learning_finds_the_optimal_policy():
    learner = learning.OnlineLearner(lambda s: np.flatnonzero(COSTS[s] < np.inf), discount=0.8)
    state, rng = 0, np.random.default_rng(0)
    for _ in range(4000):
        action = learner.act(state)
        after = rng.choice(8, p=P[state, action])
        learner.observe(state, action, COSTS[state, action], after)
        state = after
    best = (COSTS + 0.8 * P @ OPTIMAL).argmin(axis=1)
    assert np.mean([learner.best(state) == best[state] for state in range(8)]) > 0.8


def test_a_receding_horizon_takes_the_first_action_of_each_plan():
    moves, costs = sparse_arrays()
    model, final = lpadp.TabularMDP(moves, costs, criterion="average"), np.arange(20.0) / 10
    later = reference.staged_values(moves, costs, 3, final)[1]
    policy = learning.receding_horizon(model, 3, terminal=lambda x: final[x[:, 0]])
    assert policy(range(20)).tolist() == (costs + moves @ later).argmin(axis=1).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learning.q_learning(MODEL, iteration=3), "did you mean 'iterations'"),
        (lambda: learning.q_learning(MODEL, step=0.1), "step size"),
        (lambda: learning.q_learning(AssetSelling()), "varies with time"),
        (lambda: learning.value_iteration(MODEL, post_decision=True), "no post-decision"),
        (lambda: learning.value_iteration(MODEL, "table"), "a store is"),
        (lambda: learning.policy_iteration(MODEL, evaluator="lstd"), "an evaluator"),
        (lambda: LSTD(1.5), "between 0 and 1"),
        (lambda: learning.OnlineLearner([0], discount=1).observe(0, 1, 0, 0), "not available"),
        (lambda: learning.OnlineLearner([0], discount=1, exploration=0.1), "exploration is"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(lpadp.InputError, match=message):
        call()


class Alternating:
    def start(self, states):
        return np.zeros(len(states), np.int64)

    def __call__(self, states, memory):
        return memory

    def update(self, memory, states, actions, next_states):
        return 1 - memory


def test_a_policy_that_is_fitted_or_followed_keeps_its_memory_along_a_path():
    model = lpadp.TabularMDP(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=4)
    fitted = learning.fit_policy(model, Alternating())
    assert [fitted.value([0], t).item() for t in range(4)] == pytest.approx([2, 2, 1, 1])
    last = learning.value_iteration(model, exploration=Alternating(), iterations=1).curve[-1]
    assert last.cumulative == last.steps / 2


def test_a_method_of_your_own_learns_along_its_paths():
    values = np.zeros(8)

    def decide(states):
        factors = (COSTS + 0.8 * P @ values)[states[:, 0]]
        values[states[:, 0]] = factors.min(axis=1)
        return factors.argmin(axis=1)

    def learned():
        kept, best = values.copy(), (COSTS + 0.8 * P @ values).argmin(axis=1)
        return lambda x, t=0: kept[np.ravel(x)], lambda x, t=0: best[np.ravel(x)]

    solution = learning.learn_along_paths(MODEL, "mine", decide, learned, iterations=3)
    assert (solution.method, solution.iterations) == ("mine", 3)
    assert solution.values == pytest.approx(OPTIMAL, abs=1e-4)
