"""Writing WGSL: modules, storage and scalar expressions."""
