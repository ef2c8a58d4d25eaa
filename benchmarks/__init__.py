"""Measures clstune against its peers. See docs/benchmarks.md."""
