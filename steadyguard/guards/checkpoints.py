"""Save and restore a training run's weights and optimizer state, as safetensors."""

from pathlib import Path

import safetensors.torch
import torch

from steadyguard.files import jobs


def save(path: Path, optimizer: torch.optim.Optimizer, step: int) -> None:
    tensors = {"step": torch.tensor(step)}
    for number, weight in enumerate(optimizer.param_groups[0]["params"]):
        tensors[f"weight {number}"] = weight.detach()
        tensors |= {f"state {number} {name}": value for name, value in optimizer.state[weight].items()}
    jobs.put(path, safetensors.torch.save(tensors))


def restore(path: Path, optimizer: torch.optim.Optimizer) -> int:
    """Return the number of steps that were done; 0 if there is no checkpoint."""
    if not path.exists():
        return 0
    tensors, state = safetensors.torch.load_file(path), {}
    for number, weight in enumerate(optimizer.param_groups[0]["params"]):
        weight.data.copy_(tensors[f"weight {number}"])
        prefix = f"state {number} "
        state[number] = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(tensors["step"])
