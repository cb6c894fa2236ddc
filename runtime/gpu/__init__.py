"""Running WGSL through wgpu: the device, its memory and queue, compiled plans, and eager operations."""
