"""Benchmarks of requant beside the peers, run by `make bench`."""
