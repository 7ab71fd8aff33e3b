"""Every worker starts here: `python -m quantbench.runner.worker MODULE SETTINGS`."""

import gc
import runpy
import sys

gc.disable()  # until `serve`: torch's import makes no garbage to speak of, and is slowed by each search for some
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
