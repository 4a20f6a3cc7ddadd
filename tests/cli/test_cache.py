"""The compile cache."""

import os
import warnings

import jax
import pytest

from agents.cli import cache
from agents.training import cluster, joined


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    """JAX's settings as the code under test leaves them. The real ones stay as they are."""
    changed = {}
    monkeypatch.setattr(jax.config, "update", changed.__setitem__)
    monkeypatch.setattr(cache.compilation_cache, "reset_cache", lambda: None)
    return changed


def test_the_programs_used_longest_ago_go_first(tmp_path):
    for name, used in (("a", 30), ("b", 10), ("c", 20)):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used, 1))
    cache.prune(tmp_path, 25)
    assert sorted(os.listdir(tmp_path)) == ["a", "c"]


def test_an_entry_that_was_cut_off_is_dropped_in_silence(tmp_path):
    for name in ("jit_f-01-cache", "jit_fg-02-cache"):
        (tmp_path / name).touch()
    with warnings.catch_warnings():
        warnings.showwarning = lambda *_: pytest.fail("it was shown")
        cache._drop_failed_entries(tmp_path)
        warnings.warn(
            "Error reading persistent compilation cache entry for 'jit_f': cut", stacklevel=1
        )
    assert os.listdir(tmp_path) == ["jit_fg-02-cache"]


def test_a_cache_in_a_bucket_holds_none_of_xlas_own(settings):
    cache.keep_programs_in(cache.Path("gs://bucket/cache"))
    assert settings["jax_persistent_cache_enable_xla_caches"] == "none"


@pytest.mark.parametrize("is_ours", [True, False])
def test_several_gpu_hosts_use_only_a_cache_that_the_user_named(settings, monkeypatch, is_ours):
    if is_ours:
        monkeypatch.setattr(cluster, "USER_CACHE", jax.config.jax_compilation_cache_dir)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_: None)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with joined("localhost:1", 2, 0):
        assert settings.get("jax_enable_compilation_cache", True) != is_ours
