"""Run a command, and print its wall time, peak memory and output as JSON.

A child's peak memory starts from its parent's, so the parent is this small program
instead of one that has imported PyTorch.
"""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    finished = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    json.dump({"seconds": seconds, "peak_bytes": peak_bytes, "output": finished.stdout}, sys.stdout)
    sys.exit(finished.returncode)
