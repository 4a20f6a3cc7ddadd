"""What the benchmarks count or replace, checked without their compilers."""

import pkgutil

import jax
import pytest
import timing
import toys
import tricks
from jax.extend.core import jaxprs_in_params

import jaxenv
from agents.pqn import PQN
from jaxenv import coloring


def host_reads(jaxpr):
    """Branches and open loops. Of a choice by platform, a GPU compiles only the default."""
    count = 0
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if equation.params.get("branches_platforms"):
            inner = inner[-1:]
        else:
            count += equation.primitive.name in ("cond", "while")
        count += sum(map(host_reads, inner))
    return count


def reads_of(env, params):
    def play(key):
        return env.step(env.reset(key, params)[0], env.action_space(params).sample(key), params)

    return host_reads(jax.make_jaxpr(jax.vmap(play))(jax.random.split(jax.random.key(0))).jaxpr)


@pytest.mark.parametrize(("platform", "side"), [("gpu", 41), ("cpu", 43)])
def test_a_coloring_episode_branches_only_on_a_cpu(monkeypatch, platform, side):
    monkeypatch.setenv("JAXENV_TUNE_FOR", platform)  # each has its own size, and so its own trace
    params = coloring.Params(coloring.touching_cells(2), side, augment=True, preset="cremi")
    assert bool(reads_of(coloring, params)) == (platform == "cpu")


@pytest.mark.parametrize("name", [name for name in jaxenv.registered() if "Coding" in name])
def test_a_coding_episode_never_branches(name):
    assert not reads_of(*jaxenv.make(name))


def test_training_is_timed_for_an_agent_that_leaves_its_sizes_open():
    assert timing.training(PQN(toys.Counter()), None, 1, at_least=0)["steps/s"] > 0


def test_each_trick_replaces_names_that_exist():
    names = [name for _, patches in tricks._TRICKS.values() for name in patches]
    assert len(names) >= len(tricks._TRICKS)
    assert all(pkgutil.resolve_name(name) is not None for name in names)
