"""Graphs: nodes and regions, and how they are built, run and checked."""
