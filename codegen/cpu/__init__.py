"""Plans to LLVM IR, with explicit vectors."""
