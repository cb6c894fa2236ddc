"""The tensor, its tape, and the one dispatch point behind every operation."""
