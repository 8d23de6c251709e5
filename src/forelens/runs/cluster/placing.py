"""Which nodes get workers, and what each worker takes there."""

from collections.abc import Iterable, Mapping
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forelens.errors import RunError, SettingsError


def places(nodes: Iterable[Mapping[str, Any]], gpus_each: int) -> list[dict[str, Any]]:
    """An actor's options for each `gpus_each` GPUs of a node, or with none, for each node."""
    resources = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    most = max(int(held.get("GPU", 0)) for held in resources.values())
    if gpus_each > max(most, 1):
        raise SettingsError(
            f"A worker is to take {gpus_each} GPUs, and no Ray node has more than {most}. Lower "
            "--gpus-per-worker."
        )
    found: list[dict[str, Any]] = []
    for node, held in resources.items():
        if most and gpus_each:
            found += [on_node(node, num_gpus=gpus_each)] * (int(held.get("GPU", 0)) // gpus_each)
        elif held.get("CPU"):
            found.append(on_node(node, num_cpus=held["CPU"]))
    if not found:
        raise RunError("No Ray node offers a CPU or a GPU to work on. Add a node to the cluster.")
    return found


def on_node(node: str, num_cpus: float = 0, num_gpus: int = 0) -> dict[str, Any]:
    pinned = NodeAffinitySchedulingStrategy(node, soft=False)
    return {"scheduling_strategy": pinned, "num_cpus": num_cpus, "num_gpus": num_gpus}
