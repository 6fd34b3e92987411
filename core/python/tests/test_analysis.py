"""Synthesis, simulation and numerics, and how long calls share the interpreter."""

import os
import signal
import threading
import types
import typing
from pathlib import Path

import pytest

import oxccl
from oxccl import reports

RING = oxccl.Graph(5, [(gpu, (gpu + 1) % 5, 20) for gpu in range(5)])


def conforms(value, kind):
    if typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind)
        assert set(value) == set(hints), kind
        return all(conforms(value[key], hints[key]) for key in hints)
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return value is None or conforms(value, typing.get_args(kind)[0])
    if typing.get_origin(kind) is list:
        return all(conforms(item, *typing.get_args(kind)) for item in value)
    return type(value) is kind


def test_an_all_gather_on_a_ring_of_links_uses_both_directions():
    # Each GPU takes in 4 of 5 shares over two links of 20 GB/s.
    made = oxccl.synthesize("all_gather", RING)
    assert (made.algbw, made.optimum, made.schedule.ranks) == (pytest.approx(50), pytest.approx(50), 5)
    Path("ring.toml").write_text(RING.toml())
    assert oxccl.synthesize("all_gather", Path("ring.toml")).schedule == made.schedule
    [own, one_way] = [
        oxccl.simulate(it, RING, sizes=["1G"]) for it in (made.schedule, oxccl.generate("ring", "all_gather", 5))
    ]
    assert own["graph"]["share"] == pytest.approx(1) and one_way["graph"]["single_route_algbw"] == pytest.approx(25)
    [forecast] = own["forecasts"]
    assert forecast["schedule"]["microseconds"] >= forecast["lower_bound"] == pytest.approx(2**30 / 50e3)


@pytest.mark.parametrize("topology", ["nvswitch", "dgx-1"])
def test_a_simulation_is_of_its_declared_type(topology):
    report = oxccl.simulate(oxccl.generate("ring", "all_gather", 8), topology, sizes=[1024, "1M"])
    assert conforms(report, reports.Simulation)
    assert [it["bytes"] for it in report["forecasts"]] == [1 << 10, 1 << 20]


def test_numerics_tell_a_ring_from_all_pairs():
    ring, pairs = (oxccl.numerics(oxccl.generate(name, "all_reduce", 4)) for name in ("ring", "allpairs"))
    assert conforms(ring, reports.Numerics)
    assert (ring["roundings"], ring["chunks"]["same_order"]) == (3, False)
    assert (pairs["roundings"], pairs["chunks"]["same_bits"]) == (1, True)
    assert oxccl.numerics(oxccl.generate("ring", "all_gather", 4)) is None


@pytest.mark.parametrize(
    ("message", "wrong"),
    [
        ("topology absent", lambda: oxccl.synthesize("all_gather", "absent")),
        ("not alltoall", lambda: oxccl.synthesize("alltoall", RING)),
        ("max_chunks", lambda: oxccl.synthesize("all_gather", RING, max_chunks=0)),
        ("<graph>", lambda: oxccl.synthesize("all_gather", oxccl.Graph(3, [(0, 1, 10)]))),
        ("<graph>", lambda: oxccl.synthesize("all_gather", oxccl.Graph(2, [(0, 1, float("nan"))]))),
        ("<graph>", lambda: oxccl.simulate(oxccl.generate("ring", "all_gather", 8), RING)),
    ],
)
def test_wrong_arguments_are_named(message, wrong):
    with pytest.raises(ValueError, match=message):
        wrong()


@pytest.mark.parametrize("call", [oxccl.load, lambda path: oxccl.synthesize("all_gather", path)])
def test_a_long_call_lets_threads_run_and_ctrl_c_end_it(call):
    """The call reads a pipe that stays open, and only another thread can interrupt it."""
    os.mkfifo("pipe")
    ended = threading.Event()

    def interrupt():
        with open("pipe", "w"):
            os.kill(os.getpid(), signal.SIGINT)
            ended.wait()

    thread = threading.Thread(target=interrupt, daemon=True)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        call("pipe")
    ended.set()
    thread.join()
