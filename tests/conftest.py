"""Fixtures that several test folders share."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from hypothesis import HealthCheck, settings
from safetensors.numpy import save_file

from agents.cli import main
from jaxenv.coding.build import Classifier
from jaxenv.core import InputError

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # tracing makes many small objects

# Tests and the processes that they start compile many of the same programs. Compiling dominates
# their time, so they also skip the backend's optimizations, and use its quicker emitters.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
_flags = [os.environ.get("XLA_FLAGS", ""), "--xla_backend_optimization_level=1"]
_flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
os.environ["XLA_FLAGS"] = " ".join(_flags)
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    for _name, _value in (
        ("jax_compilation_cache_dir", _cache.name),
        ("jax_persistent_cache_min_compile_time_secs", 0.1),
    ):
        os.environ[_name.upper()] = str(_value)
        jax.config.update(_name, _value)


@pytest.fixture
def optimized():
    """For a test that spends longer in its programs than in compiling them."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def tuned_for(request, monkeypatch):
    """Each platform's choices in turn, on this machine's device."""
    monkeypatch.setenv("JAXENV_TUNE_FOR", request.param)
    return request.param


@pytest.fixture
def cli(capsys):
    """Run `jaxenv` in this process, check its status, and return all that it printed."""

    def run(*arguments, status=0):
        code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert code == status, captured.out + captured.err
        return captured.out + captured.err

    return run


@pytest.fixture
def spawn(tmp_path):
    """Start Python with some arguments, in a process of its own with so many CPU devices."""
    started = []

    def start(*arguments, devices=1, env=()):
        ours = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        ours["PYTHONPATH"] = str(Path(__file__).parent)
        started.append(
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | ours | dict(env),
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def small_run(tmp_path):
    """The arguments of a small `jaxenv train coding`, on 17 pictures."""
    toys.coding_dataset(17).save(tmp_path / "data")
    small = ("--features-only", "--num-envs", 8, "--rollout-steps", 6, "--hidden", 8)
    return "train", "coding", "--data", tmp_path / "data", *small


@pytest.fixture
def train(small_run, spawn):
    """Start that run in a process of its own."""
    return lambda *more, **options: spawn("-m", "agents.cli", *small_run, *more, **options)


@pytest.fixture
def refused(cli):
    """Run `jaxenv` on bad input, and return its one-line message."""

    def run(*arguments):
        last = cli(*arguments, status=2).strip().splitlines()[-1]
        assert last.startswith("jaxenv: ")
        return last

    return run


@pytest.fixture
def pretrained():
    """Load a real classifier by name, or skip the test where it cannot be downloaded."""

    def load(name):
        try:
            return Classifier(name)
        except InputError as error:
            if "cannot download" not in str(error):
                raise
            pytest.skip(str(error))

    return load


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a small random ResNet in timm's layout, so that tests need no download."""
    folder, random, tensors = tmp_path_factory.mktemp("model"), np.random.RandomState(0), {}

    def layer(conv, norm, inputs, size):
        scale = (2 / inputs / size**2) ** 0.5
        tensors[f"{conv}.weight"] = random.normal(0, scale, (8, inputs, size, size))
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            tensors[f"{norm}.{name}"] = np.full(8, value)

    layer("conv1", "bn1", 3, 7)
    for stage in range(1, 5):
        block = f"layer{stage}.0"
        for i in (1, 2):
            layer(f"{block}.conv{i}", f"{block}.bn{i}", 8, 3)
        layer(f"{block}.downsample.0", f"{block}.downsample.1", 8, 1)
    tensors |= {"fc.weight": random.normal(0, 0.1, (10, 8)), "fc.bias": np.zeros(10)}
    save_file({k: v.astype(np.float32) for k, v in tensors.items()}, folder / "model.safetensors")
    inputs = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "resnet18", "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(autouse=True)
def _own_tasks_are_forgotten():
    yield
    if registry := sys.modules.get("jaxenv.suite.registry"):
        for name in registry.TASKS.keys() - registry.STANDARD.keys():
            del registry.TASKS[name]
