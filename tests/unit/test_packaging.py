import configparser

from support.launch import TESTS

ROOT = TESTS.parent


def test_a_wheel_would_hold_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = [
        ".".join(marker.parent.relative_to(base).parts)
        for base, name in [(ROOT, "hpccoll"), (ROOT / "kernels", "hpccoll_kernels")]
        for marker in (base / name).rglob("__init__.py")
    ]
    assert sorted(setup["options"]["packages"].split()) == sorted(found)
