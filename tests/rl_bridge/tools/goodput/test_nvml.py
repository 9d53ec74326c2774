"""The NVML hook, through the installed pynvml, against a stand-in for the driver."""

import subprocess
import sys

import pynvml
import pytest
import torch

from resilience.ntp._nvml import NvmlPower
from resilience.ntp._pace import Pace, pace
from tests import ROOT
from tests.rl_bridge.tools.goodput.driver import OTHER, OURS, Driver
from transport._runtime.cuda import streams

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    driver = Driver(monkeypatch.setattr)
    yield driver
    assert (driver.users, driver.limits[OTHER]) == (0, 700_000)


def at(power):
    return Pace(1.0, power, 1)


@pytest.mark.parametrize(("found", "boosted"), [(700, 840), (500, 600), (800, 840), (880, 880)])
def test_a_boost_is_undone_at_power_one_and_on_close(driver, found, boosted):
    driver.limits[OURS] = found * 1000
    with NvmlPower(OURS) as hook:
        for power, watts in [(1, found), (1.2, boosted), (1.2, boosted), (1, found), (1.2, boosted)]:
            hook(at(power))
            assert driver.limits[OURS] == watts * 1000
    hook(at(1.2))
    hook.close()
    assert driver.limits[OURS] == found * 1000


@pytest.mark.parametrize("highest", [700_000, 777_777, 900_000])
def test_it_stays_within_the_cards_range_and_tells_the_cap(driver, highest):
    driver.highest = highest
    with NvmlPower(OURS) as hook:
        assert hook.cap == highest / 700_000
        hook(pace(8, 1, 1, power_cap=hook.cap))
        assert driver.limits[OURS] == highest
        hook(at(1))
        with pytest.warns(RuntimeWarning, match=f"allows {hook.cap:.2f} times its power, not 1.30"):
            hook(at(1.3))
        assert driver.limits[OURS] == highest


@pytest.mark.parametrize(
    ("uuid", "refusal", "said"),
    [
        (OURS, pynvml.NVML_ERROR_NO_PERMISSION, "Insufficient Permissions .it takes root"),
        (OURS, pynvml.NVML_ERROR_NOT_SUPPORTED, "Not Supported"),
        ("GPU-unknown", None, "Not Found"),
    ],
)
def test_a_card_that_refuses_from_the_start_has_a_cap_of_one(driver, uuid, refusal, said):
    driver.refusal = refusal
    with pytest.warns(RuntimeWarning, match=f"{uuid}: {said}"):
        hook = NvmlPower(uuid)
    hook(at(1.2))
    assert (hook.cap, driver.limits[OURS]) == (1, 700_000)


def test_a_missing_driver_is_a_warning_too(driver):
    driver.nvmlInitWithFlags = lambda flags: pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    with pytest.warns(RuntimeWarning, match="Driver Not Loaded"), NvmlPower(OURS) as hook:
        assert hook.cap == 1


def test_later_refusals_stop_nothing_and_the_restore_is_tried_again(driver):
    with NvmlPower(OURS) as hook:
        hook(at(1.1))
        driver.refusal = pynvml.NVML_ERROR_NO_PERMISSION
        with pytest.warns(RuntimeWarning, match="cannot raise"):
            hook(at(1.2))
        with pytest.warns(RuntimeWarning, match=f"cannot restore.*nvidia-smi -i {OURS} -pl 700"):
            hook(at(1))
        assert (hook.cap, driver.limits[OURS]) == (1, 770_000)
        driver.refusal = None
    assert driver.limits[OURS] == 700_000


@pytest.mark.parametrize("device", [None, 0, "cuda", "cuda:0", torch.device("cuda", 0)])
def test_a_cuda_index_is_not_taken_for_nvmls(driver, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(streams, "uuids", lambda: [OURS.removeprefix("GPU-")])
    with NvmlPower(device) as hook:
        hook(at(1.1))
        assert driver.limits == {OTHER: 700_000, OURS: 770_000}


@pytest.mark.parametrize("device", ["cpu", "", "nonsense", -1, 99])
def test_what_is_no_gpu_is_an_error(device):
    with pytest.raises(ValueError, match="CUDA devices or a 'GPU-"):
        NvmlPower(device)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ImportError, match=r"\.\[power\]"):
        NvmlPower(OURS)


def _boost_and_leave(parent):
    Driver(setattr, on_set=parent.send)
    NvmlPower(OURS)(at(1.2))
    return "left"


def test_a_multiprocessing_worker_restores_the_limit_as_it_ends(spawn):
    child = spawn(_boost_and_leave)
    assert [child.recv() for _ in range(4)] == [700_000, 840_000, "left", 700_000]


SCRIPT = """
import os, sys
from resilience.ntp._nvml import NvmlPower, Pace
from tests.rl_bridge.tools.goodput.driver import OURS, Driver
Driver(setattr, on_set=lambda limit: print(limit, flush=True))
NvmlPower(OURS)(Pace(1.1, 1.2, 1))
if not os.fork():
    sys.exit()
os.wait()
print("forked", flush=True)
raise KeyError("the training loop crashed")
"""


def test_a_crash_restores_the_limit_and_a_forks_exit_does_not():
    root = ROOT
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == ["700000", "840000", "forked", "700000"], done.stderr
    assert done.returncode == 1
