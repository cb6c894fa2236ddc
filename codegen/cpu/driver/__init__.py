"""The native driver, which runs a whole plan in one call.

`translation` turns a plan into `bytecode` once, with its sizes still symbolic and its temporaries placed by `arena`.
One fixed `interpreter` runs every plan's bytecode, so LLVM's time does not grow with the launches, and shares launches
among the threads of the `pool`. Those two are the C ABI. `builtin` wraps it for CPython.
`image` and `layout` are all that a caller needs, and import no code generator.
"""
