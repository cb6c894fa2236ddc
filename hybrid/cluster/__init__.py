"""More than one machine: `mpi` for training and `ray_serve` for serving. Both need the `cluster` extra."""
