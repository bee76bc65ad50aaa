"""Speed beside a plain baseline, and quality beside other libraries. Run as `python -m benchmarks.NAME`."""
