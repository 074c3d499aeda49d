"""Run the benchmarks and print one table: python benchmarks/run.py [NAME ...]"""

import importlib
import sys

NAMES = ("accumulating", "caching", "writing", "evaluating")

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        module = importlib.import_module(name)
        print(f"{name}: {module.__doc__}")
        for figure in module.figures():
            print(f"  {figure}", flush=True)
