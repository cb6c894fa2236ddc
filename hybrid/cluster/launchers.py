"""What launchers of several processes tell each of them."""

import os

# Each variable, and the most that it can be in a job of one.
VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": 1, "PMI_SIZE": 1, "MV2_COMM_WORLD_SIZE": 1, "SLURM_STEP_NUM_TASKS": 1,
    "LOCAL_WORLD_SIZE": 1, "GROUP_WORLD_SIZE": 1, "PMIX_RANK": 0, "PMI_RANK": 0, "PALS_RANKID": 0,
}  # fmt: skip


def sign_of_company() -> str | None:
    """A setting which shows that this process is one of several."""
    for name, most in VARIABLES.items():
        if (value := os.environ.get(name, "")).isdecimal() and int(value) > most:
            return f"{name}={value}"
    return None


def may_have_company() -> bool:
    """A rank of 0 alone does not tell."""
    return bool(sign_of_company()) or any(name in os.environ for name, most in VARIABLES.items() if most == 0)
