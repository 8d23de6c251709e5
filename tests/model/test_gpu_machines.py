"""Machines that we don't have, imitated by what torch and the system would say on them."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import forelens as fl
from forelens.decoding.engine import decode_all
from forelens.decoding.jobs import Job
from forelens.errors import GIB, SettingsError
from forelens.model import anatomy, placement
from forelens.model import device as device_module
from forelens.settings import Sampling
from tests.support.tiny_models import tiny_model


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_driver_that_is_too_old_stops_the_command(model_folder, device, monkeypatch):
    def is_available():
        warnings.warn(
            "The NVIDIA driver on your system is too old (found version 12040).", stacklevel=1
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SettingsError, match=r"supports CUDA 12\.4.*cu126 build.*--device cpu"):
        fl.load_model(model_folder, device=device)
    assert fl.load_model(model_folder, device="cpu").device.type == "cpu"


@pytest.mark.parametrize(
    ("device", "capability", "parameters", "expected"),
    [
        ("cuda", (7, 5), 8e9, torch.float16),
        ("cuda", (8, 0), 1e8, torch.bfloat16),
        ("cpu", True, 3e9, torch.bfloat16),
        ("cpu", True, 1e9, torch.float32),
        ("cpu", False, 3e9, torch.float32),
    ],
)
def test_the_default_dtype_is_quick_on_the_device(
    device, capability, parameters, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(device_module, "cpu_has_bfloat16", lambda: capability)
    assert placement.choose_dtype("auto", torch.device(device), parameters) == expected


def test_an_old_gpu_is_never_asked_for_a_widened_bfloat16_product(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    on_v100 = {"is_cuda": True, "device": torch.device("cuda")}
    assert device_module.widens_products(SimpleNamespace(dtype=torch.float16, **on_v100))
    assert not device_module.widens_products(SimpleNamespace(dtype=torch.bfloat16, **on_v100))


def test_without_flash_attention_no_kernel_is_given_grouped_heads(monkeypatch):
    def written():
        network = tiny_model("granite").network
        network.set_attn_implementation("sdpa")
        model = fl.load_model(network, tiny_model().chat)
        return decode_all(model, [Job([1, 2, 3], 9), Job([4] * 9, 9)], Sampling(0))

    expected, attend, heads = written(), functional.scaled_dot_product_attention, set()

    def watched(query, key, *rest, **named):
        heads.add((query.shape[1], key.shape[1]))
        return attend(query, key, *rest, **named)

    monkeypatch.setattr(
        anatomy, "_lacks_flash_attention", lambda n: "sdpa" in n.config._attn_implementation
    )
    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    assert (written(), heads) == (expected, {(4, 4)})


@pytest.mark.parametrize(("needed", "used"), [(16, 1), (20, 2), (60, 4), (500, 8)])
def test_only_the_gpus_that_are_used_are_opened(needed, used, monkeypatch):
    opened = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(placement, "free_bytes", lambda gpu: opened.append(gpu.index) or 24 * GIB)
    assert list(placement.room_for(needed * GIB, "cuda")) == [f"cuda:{n}" for n in range(used)]
    assert opened == list(range(used))


@pytest.mark.parametrize(
    ("free", "used"), [([3, 80, 80], [1]), ([1, 15, 2, 15, 80], [1, 3]), ([20, 80], [1])]
)
def test_a_busy_gpu_is_passed_over(free, used, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(placement, "free_bytes", lambda gpu: free[gpu.index] * GIB)
    assert list(placement.room_for(16 * GIB, "cuda")) == [f"cuda:{n}" for n in used]


def test_weights_are_shared_out_by_each_gpus_room():
    limits = placement.placement(60 * GIB, {"cuda:0": 80 * GIB, "cuda:2": 20 * GIB})["max_memory"]
    assert limits == {0: pytest.approx(1.1 * 48 * GIB), 2: 20 * GIB}


def test_a_gpu_that_torch_has_no_kernels_for_stops_the_command(model_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    with pytest.raises(SettingsError, match=r"capability 7\.0.*cu126 build"):
        fl.load_model(model_folder)


@pytest.mark.parametrize(
    ("groups", "files", "variables", "free"),
    [
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": 8 * GIB}
            | {"slurm/job_7/memory.stat": f"anon {3 * GIB}\nfile {4 * GIB}"},
            {},
            5,
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7",
            {"memory/slurm/job_7/memory.limit_in_bytes": 4 * GIB}
            | {"memory/memory.limit_in_bytes": 2**63 - 4096},
            {},
            3,
        ),
        ("4:memory:/docker/ab12", {"memory/memory.limit_in_bytes": 6 * GIB}, {}, 5),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "3"}, 2),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "0"}, 500),
    ],
    ids=["cgroup v2", "cgroup v1", "a container", "Slurm alone", "a whole node"],
)
def test_batches_are_sized_from_the_jobs_limit(
    groups, files, variables, free, tmp_path, monkeypatch
):
    for name, contents in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    machine = SimpleNamespace(
        virtual_memory=lambda: SimpleNamespace(available=500 * GIB),
        Process=lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=GIB)),
    )
    monkeypatch.setattr(device_module, "psutil", machine)
    monkeypatch.setattr(device_module, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(device_module, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(device_module, "_job_limits", device_module._job_limits.__wrapped__)
    assert device_module.free_bytes(torch.device("cpu")) == free * GIB
