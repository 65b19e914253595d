"""Benchmarks. `make bench` runs `speed`, and `make bench-scale` runs `scale`."""
