"""The shaders of each kind of kernel."""
