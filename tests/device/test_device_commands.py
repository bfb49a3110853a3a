"""What `hpccoll doctor` and `hpccoll bench` say and check on GPUs."""

import json

import pytest

import hpccoll
from device_support.backends import IS_SIMULATED
from hpccoll import cli
from hpccoll.cli.bench import trial

pytestmark = pytest.mark.mpi


def output_of(capsys, command):
    """Return what rank 0 has printed, on every rank."""
    capsys.readouterr()
    assert cli.main(command.split()) == 0
    return hpccoll.init().comm.bcast(capsys.readouterr().out)


def doctors_report(capsys):
    return " ".join(output_of(capsys, "doctor").split())


@pytest.mark.skipif(not IS_SIMULATED, reason="real GPUs may have no link")
def test_the_doctor_names_cuda_ipc(gpu, capsys):
    assert "ok CUDA IPC GPU arrays go by CUDA IPC" in doctors_report(capsys)


@pytest.mark.skipif(not IS_SIMULATED, reason="needs the stand-in")
def test_the_doctor_says_why_the_ranks_fall_back(gpu, capsys, monkeypatch):
    monkeypatch.setattr(gpu.driver, "drops_peers_writes", hpccoll.init().rank == 1)
    report = doctors_report(capsys)
    assert "no CUDA IPC, since rank 1 does not see what rank 0 has written" in report
    assert "IOMMU" in report


@pytest.mark.parametrize("collective", trial.BENCHMARKS)
def test_the_benchmark_checks_each_call_on_arrays_from_empty(gpu, capsys, monkeypatch, collective):
    monkeypatch.setattr(trial, "BATCH_CALLS", 1)
    command = f"bench {collective} --device cuda --empty -b 2K -e 2K -n 1 -w 0 --json"
    assert json.loads(output_of(capsys, command))["arrays"].startswith("empty(), ")
