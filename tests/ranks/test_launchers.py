"""Which launcher's variables count, where several have set theirs."""

import pytest

from isoeval.ranks.finding import launch_here, own_device_number

SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}
PMI = {"PMI_RANK": "5", "PMI_SIZE": "8"}


@pytest.mark.parametrize(
    ("variables", "place", "device"),
    [
        ({**SRUN, **PMI, "MASTER_ADDR": "127.0.0.1"}, (None, 5, 8), 1),
        ({**SRUN, **PMI}, ("numpy", 5, 8), 1),
        ({**SRUN, "RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}, None, 0),
        ({**SRUN, "WORLD_SIZE": "1"}, (None, 5, 8), 1),
        ({"PADDLE_TRAINER_ID": "1", "PADDLE_TRAINERS_NUM": "2", "FLAGS_selected_gpus": "3"}, ("paddle", 1, 2), 3),
    ],
)
def test_the_innermost_launcher_gives_the_place_and_the_device(variables, place, device, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = launch_here()
    assert (found and (found[0] and found[0].name, found[1].rank, found[1].size)) == place
    assert own_device_number() == device
