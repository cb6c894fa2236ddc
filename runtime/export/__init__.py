"""A model as a C library: an archive, its header, its weights, an example and a CMake file.

`folder` writes them. `variants` schedules the plan for each instruction set, `weights_file` packs the constants for
those, `objects` compiles all the code into one object file, `archive` wraps that, and `sources` fills in the templates.
"""
