"""`jit`: training steps that are traced once and then run as one program on the live weights."""
