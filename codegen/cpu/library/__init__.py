"""The code round the driver that makes a model a C library. It is LLVM IR, so exporting needs no C compiler.

`tables` describes the model as constant data. `opening` and `calls` write the functions that the header declares, which
work from those tables. They reach the operating system through `systems`, and ask `processors` what the CPU can run.
"""
