"""From Python to programs: `trace`, `compile` and `jit`."""
