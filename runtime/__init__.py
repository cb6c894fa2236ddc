"""What runs a plan: compilation and its cache, threads, memory, devices and the program."""
