"""Seeded random programs of views, writes in place, dynamic sizes and gradients, checked against PyTorch.

python -m tests.random_programs 0 10000              # every path; the costly ones take one program in 100
python -m tests.random_programs 0 200 --every 1 --paths compiled jit
python -m tests.random_programs 1000000 1001000     # from here on, with branches, loops and sizes from data
python -m tests.random_programs 17 18 --every 1 --show
"""
