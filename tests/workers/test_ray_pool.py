"""A real Ray cluster gives the results of a single process, even while it loses nodes."""

import os
import shutil
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from unittest import mock

import psutil
import pytest
import torch

import forelens as fl
from forelens.console import notify
from forelens.errors import ModelError, RunError, SettingsError
from forelens.store.folder import RunFolder
from tests.support.command import forelens
from tests.support.faults import (
    assert_same_run,
    in_small_steps,
    planner_run,
    succeed,
    tiny_experiment,
    tiny_fit,
    tiny_study,
    write_corpus,
)
from tests.support.tiny_models import tiny_model, tiny_network, tiny_tokenizer

ray = pytest.importorskip("ray")

from forelens.workers import ray_pool  # noqa: E402
from tests.support.ray_nodes import Nodes, fatal_on, losing, private_ray, wait_for_all  # noqa: E402

DEATH = "A Ray worker has died"


@pytest.fixture(scope="module", autouse=True)
def surroundings():
    with in_small_steps(), private_ray():
        yield


@pytest.fixture(scope="module")
def running_nodes(surroundings):
    nodes = Nodes()
    yield nodes
    nodes.close()


@pytest.fixture
def nodes(running_nodes):
    """A head with one CPU."""
    yield running_nodes
    running_nodes.shrink()


@pytest.fixture
def pool_of(nodes):
    """Pools of workers that hold no model, and so start quickly."""
    with ray_pool.connected(nodes.address):
        yield lambda make=int, identify=lambda _: {}: ray_pool.ray_pool(make, identify, 1)


def test_a_run_loses_a_node_thinking_and_another_reading(nodes, model_folder, tmp_path):
    lens, corpus = tmp_path / "lens.safetensors", write_corpus(tmp_path / "corpus.txt")
    succeed(*tiny_fit("jacobian", model_folder, corpus, lens))
    succeed(*tiny_study(model_folder, tmp_path / "alone", "--lens", lens))

    def unshared(folder, listing=ray_pool._listing):
        """As if the nodes had other files under the model's path."""
        return {name: (size, 0) for name, (size, _) in listing(folder).items()}

    spread = tiny_study(model_folder, tmp_path / "spread", "--lens", lens, "--ray", nodes.address)
    with (
        losing(nodes.add(), nodes.add()),
        mock.patch.object(ray_pool, "_listing", unshared),
        mock.patch("forelens.model.loading._load_network", side_effect=AssertionError),
    ):
        outcome = succeed(*spread)
    assert outcome.err.count(DEATH) == 2
    assert "raylet" not in outcome.out
    assert_same_run(tmp_path / "spread", tmp_path / "alone")
    ours, theirs = (RunFolder(tmp_path / name).read_manifest() for name in ("spread", "alone"))
    assert (ours.model, ours.lenses) == (theirs.model, theirs.lenses)


@pytest.mark.parametrize("fit", ["fit_jacobian", "fit_tuned"])
@pytest.mark.slow
def test_a_fit_of_a_model_object_loses_a_node(nodes, capsys, fit):
    tokenizer = tiny_tokenizer()
    model = fl.load_model(tiny_network("qwen3", tokenizer), tokenizer)
    corpus = [f"What is {n} times {n + 1}? " * 5 for n in range(6)]
    alone = getattr(fl, fit)(model, corpus, prompts=6)
    with losing(nodes.add()):
        spread = getattr(fl, fit)(model, corpus, prompts=6, device="cpu", ray=nodes.address)
    assert capsys.readouterr().err.count(DEATH) == 1
    assert spread.provenance == alone.provenance
    torch.testing.assert_close(spread.matrices, alone.matrices, rtol=0, atol=0)


@pytest.mark.slow
def test_each_experiment_loses_a_node(nodes, tmp_path):
    alone = planner_run(tmp_path)
    spread = shutil.copytree(alone, tmp_path / "spread")
    for command in ("steer", "thinking"):
        succeed(*tiny_experiment(command, alone))
        with losing(nodes.add()):
            assert DEATH in succeed(*tiny_experiment(command, spread, "--ray", nodes.address)).err
        nodes.shrink()
    assert_same_run(spread, alone)


def test_a_sole_item_comes_once_and_a_stream_comes_whole(nodes, pool_of):
    first, second = nodes.add(), nodes.add()
    with pool_of() as pool:
        wait_for_all(pool)
        assert sorted(pool.map(fatal_on(first, lambda _, n: [n]), range(9))) == list(range(9))
        streamed = list(pool.map(fatal_on(second, lambda _, n: [n, -n]), [1, 2]))
        assert pool.size == 1
    assert set(streamed) == {1, -1, 2, -2}
    assert len(streamed) == 6


def test_a_shard_that_starts_again_sees_the_progress_made(nodes, pool_of, tmp_path):
    def count_on(got, _worker, _shard):
        for number in range(len(got), 6):
            if number == 4 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            time.sleep(0.6)
            yield number

    got = []
    nodes.add()
    with pool_of() as pool:
        wait_for_all(pool)
        for number in pool.map(partial(count_on, got), [None]):
            got.append(number)
    assert got == list(range(6)) and (tmp_path / "died").exists()


def test_results_come_before_their_shard_ends(pool_of, tmp_path):
    def until_seen(worker, seen):
        while not seen.exists():
            time.sleep(0.01)
            yield []
        yield ["done"]

    with pool_of() as pool:
        results = pool.map(until_seen, [tmp_path / "seen"])
        assert next(results) == []
        (tmp_path / "seen").touch()
        assert list(results)[-1] == ["done"]


def test_workers_run_only_a_little_ahead_of_the_slowest(nodes, pool_of, tmp_path):
    def first_is_slow(worker, number):
        while number == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        yield number

    nodes.add()
    shards = iter(range(100))
    with pool_of() as pool:
        results = pool.map(first_is_slow, shards)
        assert [next(results) for _ in range(3)] == [1, 2, 3]
        assert next(shards) == 4
        (tmp_path / "go").touch()
        assert next(results) == 0


def test_the_last_death_is_an_error(pool_of):
    with pool_of() as pool, pytest.raises(RunError, match="Every Ray worker has died"):
        list(pool.map(lambda *_: os._exit(1), [0]))


def test_our_errors_arrive_as_themselves(pool_of):
    def refuse(*_):
        raise ModelError("Too large.")

    for make in (refuse, int):
        with pool_of(make) as pool, pytest.raises(ModelError) as caught:
            list(pool.map(refuse, [0]))
        assert (type(caught.value), str(caught.value)) == (ModelError, "Too large.")


def test_a_node_that_lacks_a_module_gets_a_remedy(pool_of):
    with (
        pool_of(lambda: __import__("my_own_lens")) as pool,
        pytest.raises(RunError, match=r"my_own_lens.*Every node needs"),
    ):
        list(pool.map(max, [0]))


def test_workers_that_differ_are_refused(nodes, pool_of):
    nodes.add()
    with (
        pool_of(os.getpid, lambda pid: {"dtype": pid}) as pool,
        pytest.raises(RunError, match=r"dtype is \d+ on one Ray worker and \d+ on another"),
    ):
        wait_for_all(pool)


def test_each_worker_has_its_own_gpus(nodes):
    nodes.add(num_gpus=5)
    with (
        ray_pool.connected(nodes.address),
        ray_pool.ray_pool(lambda: os.environ["CUDA_VISIBLE_DEVICES"], lambda _: {}, 2) as pool,
    ):
        wait_for_all(pool)
        taken = list(pool.map(lambda gpus, _: gpus.split(","), range(2)))
    assert pool.size == 2
    assert len(set(taken)) == len(taken) == 4


def test_places_follow_the_hardware():
    def counts(gpus_each, *resources):
        nodes = [
            {"NodeID": f"{number + 1:056}", "Alive": bool(held), "Resources": held or {"GPU": 8}}
            for number, held in enumerate(resources)
        ]
        return [(p["num_cpus"], p["num_gpus"]) for p in ray_pool.places(nodes, gpus_each)]

    mixed, dead = [{"CPU": 4}, {"CPU": 8, "GPU": 2}], None
    assert counts(1, *mixed, dead) == [(0, 1), (0, 1)]
    assert counts(0, *mixed) == [(4, 0), (8, 0)]
    assert counts(1, {"memory": 1}, {"CPU": 4}, dead) == [(4, 0)]
    with pytest.raises(SettingsError, match="no Ray node has more than 2"):
        counts(3, *mixed)


def test_a_folder_is_copied_only_where_it_differs(pool_of, tmp_path):
    (tmp_path / "weights").write_bytes(b"12345")
    folder = ray_pool.DriverFolder.at(tmp_path)

    def look(worker, folder):
        ray_pool.CHUNK_BYTES = 2
        with folder.reached() as path:
            yield path, (path / "weights").read_bytes()

    with pool_of() as pool:
        assert list(pool.map(look, [folder])) == [(tmp_path, b"12345")]
        os.utime(tmp_path / "weights", (0, 0))
        ((copy, contents),) = pool.map(look, [folder])
    assert contents == b"12345"
    assert not copy.exists()


def test_local_ray_stays_on_loopback():
    before = set(psutil.Process().children(recursive=True))
    with ray_pool.connected("local"), ray_pool.ray_pool(lambda: 3, lambda _: {}, 1) as pool:
        assert sorted(pool.map(lambda worker, n: [worker * n], range(3))) == [0, 3, 6]
        started = set(psutil.Process().children(recursive=True)) - before
        addresses, commands = set(), []
        for process in started:
            with suppress(psutil.NoSuchProcess):
                commands += process.cmdline()
                ends = (end for each in process.net_connections() for end in each[3:5] if end)
                addresses |= {end.ip.removeprefix("::ffff:") for end in ends}
    assert addresses - {"::1"} == {"127.0.0.1"}
    assert not [part for part in commands if part.endswith("dashboard.py")]
    assert not ray.is_initialized()


def test_an_unreachable_cluster_gets_a_remedy(model_folder, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "127.0.0.1", "ray://127.0.0.1:1"):
            outcome = forelens(*tiny_study(model_folder, tmp_path / "run", "--ray", address))
            assert outcome.status == 1
            assert f"Can't join a Ray cluster at {address}" in outcome.err
    assert not (tmp_path / "run").exists()


def test_a_missing_ray_gets_a_remedy(model_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    outcome = forelens(*tiny_study(model_folder, tmp_path / "run", "--ray", "local"))
    assert outcome.status == 1
    assert "its [ray] extra" in outcome.err


def test_the_workers_notices_are_shown_once(pool_of, capsys):
    def falling_back(_, shard):
        notify("Using a slower route.")
        return [shard]

    with pool_of(make=lambda: notify("Loaded.")) as pool:
        assert sorted(pool.map(falling_back, range(3))) == [0, 1, 2]
    assert capsys.readouterr().err.endswith("\nLoaded.\nUsing a slower route.\n")


def test_a_model_object_is_not_squeezed_onto_one_of_several_gpus():
    with pytest.raises(SettingsError, match="give its hub id or its folder"):
        fl.fit_jacobian(tiny_model(), ["Why not? " * 9], ray="local", gpus_per_worker=2)


def test_a_ray_that_lacks_a_private_name_is_not_started(monkeypatch):
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(SettingsError, match=r"no longer has .*start_api_server"):
        ray_pool.connected("local").__enter__()
