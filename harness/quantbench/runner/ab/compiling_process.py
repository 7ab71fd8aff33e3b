"""The process that compiles one side's kernels."""

import sys

from quantbench.runner.ab.side_library import SideLibrary
from quantbench.runner.ab.sides import Side
from quantbench.runner.offline.worker import Compiler
from quantbench.runner.worker.parent import serve

if __name__ == "__main__":
    sys.dont_write_bytecode = True  # into the working tree
    serve(lambda target, role, **side: Compiler(SideLibrary(Side(**side)), target).handle)
