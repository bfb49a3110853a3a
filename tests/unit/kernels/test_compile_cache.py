import grp
import os
import pwd
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import machinery
from types import SimpleNamespace

import pytest

from hpccoll_kernels import compile_client, native, notices, store

ANOTHER_USER = 12345
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(store.DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(notices, "_said", set())
    monkeypatch.setattr(os, "getppid", lambda: tmp_path)  # each test is a job of its own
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


def test_a_file_is_valid_under_no_other_name(cache):
    store.fetch("sum.o", lambda: b"sum")
    (cache / "sum.o").rename(cache / "max.o")
    assert store.fetch("max.o", lambda: b"max") == b"max"


@pytest.fixture
def set_abi(monkeypatch):
    monkeypatch.setattr(native, "_software", native._software.__wrapped__)
    return lambda abi: monkeypatch.setattr(machinery, "EXTENSION_SUFFIXES", [f".cpython-{abi}.so"])


def test_each_python_abi_has_its_own_files(set_abi):
    versions = set()
    for abi in ("313", "314", "314t", "314d"):
        set_abi(abi)
        versions.add(native.version_of())
    assert len(versions) == 4


def test_a_compiler_with_another_abi_than_the_program_adds_nothing(cache, set_abi):
    set_abi("314t")
    with pytest.raises(compile_client.CompileError, match="another Python"):
        native.load("f", [], "hpccoll_kernels.routing.planners:build", "addresses")
    assert list(cache.iterdir()) == []


@pytest.mark.parametrize("umask", [0, 0o002, 0o277])
def test_a_new_cache_is_private_under_any_umask(tmp_path, monkeypatch, capfd, umask):
    monkeypatch.setenv(store.DIRECTORY_VARIABLE, str(tmp_path / "a/b/cache"))
    usual = os.umask(umask)
    try:
        store.fetch("f.o", lambda: b"old")
    finally:
        os.umask(usual)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o700, 0o600]
    assert store.fetch("f.o", lambda: b"new") == b"old"
    assert capfd.readouterr().err == ""


def give_away(path):
    os.chown(path, ANOTHER_USER, -1, follow_symlinks=False)


@pytest.fixture
def linked_cache(tmp_path, monkeypatch):
    """The cache is named by links/link/cache, and is in real/parent/cache."""
    (tmp_path / "real").mkdir(0o700)
    (tmp_path / "real/parent").mkdir(0o700)
    (tmp_path / "links").mkdir(0o700)
    (tmp_path / "links/link").symlink_to(tmp_path / "real/parent")
    monkeypatch.setenv(store.DIRECTORY_VARIABLE, str(tmp_path / "links/link/cache"))
    store.fetch("f.o", lambda: b"planted")
    assert store.fetch("f.o", lambda: b"own") == b"planted"


@pytest.mark.usefixtures("linked_cache")
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("real/parent/cache", mode) for mode in (0o770, 0o707, 0o1777)),
        *((name, 0o757) for name in ("real/parent", "real", "links")),
        *(pytest.param(name, None, marks=as_root) for name in ("real/parent/cache", "real")),
        pytest.param("links/link", None, marks=as_root),
    ],
)
def test_a_folder_that_others_can_change_is_not_used(tmp_path, capfd, name, mode):
    if mode is None:
        give_away(tmp_path / name)
    else:
        (tmp_path / name).chmod(mode)
    assert [store.fetch(file, lambda: b"own") for file in ("f.o", "g.o")] == [b"own", b"own"]
    assert os.listdir(tmp_path / "real/parent/cache") == ["f.o"]
    [line] = capfd.readouterr().err.splitlines()
    assert "/" + name.rpartition("/")[-1] in line
    assert store.DIRECTORY_VARIABLE in line


@pytest.mark.usefixtures("linked_cache")
def test_a_parent_may_be_sticky_as_tmp_is(tmp_path):
    (tmp_path / "real/parent").chmod(0o1777)
    assert store.fetch("f.o", lambda: b"own") == b"planted"


@pytest.mark.usefixtures("linked_cache")
@pytest.mark.parametrize(("members", "content"), [([], b"planted"), (["another"], b"own")])
def test_a_parent_may_be_writable_by_a_group_of_one(tmp_path, monkeypatch, members, content):
    parent = tmp_path / "real/parent"
    parent.chmod(0o775)
    os.chown(parent, -1, os.getegid() or ANOTHER_USER)  # root's group never counts as private
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name="me", gr_mem=members))
    assert store.fetch("f.o", lambda: b"own") == content


def replace_by_link(path):
    path.symlink_to(path.rename(path.parent.parent / path.name))


def replace_by_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.chmod(0o620),
        lambda path: path.chmod(0o602),
        pytest.param(give_away, marks=as_root),
        replace_by_link,
        replace_by_pipe,
    ],
)
def test_a_file_that_others_can_change_is_replaced(cache, spoil):
    store.fetch("f.o", lambda: b"planted")
    spoil(cache / "f.o")
    assert store.fetch("f.o", lambda: b"own") == b"own"
    assert store.fetch("f.o", lambda: b"later") == b"own"


@pytest.mark.parametrize("call", ["open", "fstat", "replace"])
def test_a_signal_handlers_timeout_is_not_taken_for_a_bad_disk(monkeypatch, call):
    def interrupted(*arguments, **options):
        raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(os, call, interrupted)
        with pytest.raises(TimeoutError):
            store.fetch("f.o", lambda: b"code")


def test_a_signal_handler_may_compile_and_raise_during_a_compilation():
    def handle(number, frame):
        raise TimeoutError(store.fetch("f.o", lambda: compile_client.run("os:fsencode", "inner")))

    def make():
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        return compile_client.run("time:sleep", 100)

    usual = signal.signal(signal.SIGALRM, handle)
    started = time.monotonic()
    try:
        with pytest.raises(TimeoutError, match="inner"):
            store.fetch("f.o", make)
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert time.monotonic() - started < store.LONGEST_WAIT_SECONDS
    assert compile_client.run("os:fsencode", "next") == b"next"


def test_a_compiler_that_dies_or_cannot_start_is_named(monkeypatch):
    with pytest.raises(compile_client.CompileError, match="ended without an answer"):
        compile_client.run("os:_exit", 1)
    monkeypatch.setattr(sys, "executable", "/no/python")
    with pytest.raises(compile_client.CompileError, match=r"cannot start.*/no/python"):
        compile_client.run("os:fsencode", "code")
