import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpccoll_kernels import store
from support import launch


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(store.DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_of_many_at_once_only_one_compiles():
    compilations = []

    def make():
        compilations.append(None)
        time.sleep(0.1)
        return b"code"

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(store.fetch, ["f.o"] * 8, [make] * 8)) == [b"code"] * 8
    assert len(compilations) == 1


@pytest.mark.parametrize("length", [0, -1])
def test_a_truncated_file_is_replaced(cache, length):
    store.fetch("f.o", lambda: b"old")
    (cache / "f.o").write_bytes((cache / "f.o").read_bytes()[:length])
    assert store.fetch("f.o", lambda: b"new") == b"new"
    assert store.fetch("f.o", lambda: b"newer") == b"new"


def test_a_folder_that_cannot_be_made_only_costs_compilations(cache):
    cache.touch()
    assert store.fetch("f.o", lambda: b"one") == b"one"
    assert store.fetch("f.o", lambda: b"two") == b"two"


def test_a_failed_compilation_leaves_nothing_behind(cache):
    with pytest.raises(ZeroDivisionError):
        store.fetch("f.o", lambda: 1 / 0)
    assert list(cache.iterdir()) == []


def test_the_engines_key_covers_every_module_that_its_compiled_code_imports():
    program = """
import importlib, pkgutil, sys
from hpccoll.engine import compiled
before = set(sys.modules)
for module in pkgutil.iter_modules(compiled.__path__, "hpccoll.engine.compiled."):
    importlib.import_module(module.name)
imported = [sys.modules[name] for name in set(sys.modules) - before if name.startswith("hpccoll.")]
from pathlib import Path
from hpccoll.engine.machine_code import SOURCES
assert imported
for path in [Path(module.__file__) for module in imported]:
    assert any(map(path.is_relative_to, SOURCES)), path
"""
    job = launch.run([sys.executable, "-c", program])
    assert job.status == 0, job
