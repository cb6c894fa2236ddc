"""Writing LLVM IR: the emitter, and scalar expressions on vectors."""
