"""Which launcher's variables count, where several have set theirs."""

import os
import subprocess
import sys

import pytest

import isoeval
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


@pytest.mark.slow
def test_mpiexec_ends_the_other_ranks_whenever_one_is_killed(tmp_path):
    # Whether mpiexec notices a plain exit is a race, which it loses about one time in ten.
    program = (
        "import os, time; from mpi4py import MPI; MPI.COMM_WORLD.Barrier(); "
        "MPI.COMM_WORLD.rank and os.kill(os.getpid(), 9); time.sleep(20); print('left behind', flush=True); os._exit(0)"
    )
    [(command, env)] = isoeval.get_backend("numpy").collectives.commands([sys.executable, "-c", program], 2, tmp_path)
    for _ in range(30):
        done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=90)
        assert "left behind" not in done.stdout
        assert (tmp_path / "exit-1").read_text() == "137\n"
