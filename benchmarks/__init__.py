"""Measures clstune against transformers. See docs/benchmarks.md."""
