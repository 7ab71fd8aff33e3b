"""Where the worker starts on torch's CUDA build: the stand-in for CUDA has to be loaded before torch is."""

import json
import runpy
import sys

from quantbench.simulator.runtime.library import stand_in

if __name__ == "__main__":
    stand_in(json.loads(sys.argv[1])[1]["device"]["target"])
    runpy.run_module(f"{__package__}.worker", run_name="__main__", alter_sys=True)
