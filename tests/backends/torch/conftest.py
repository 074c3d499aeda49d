import pytest
import torch


@pytest.fixture
def world(monkeypatch):
    """A default process group of one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@pytest.fixture
def mesh(world):
    return torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
