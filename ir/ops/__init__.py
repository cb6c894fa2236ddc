"""The primitives: their type rules, their meanings on NumPy, and their attributes."""
