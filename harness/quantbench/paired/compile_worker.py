"""The process that compiles one side's kernels."""

import sys

from quantbench.offline.worker import Compiler
from quantbench.paired.side_library import SideLibrary
from quantbench.paired.sides import Side
from quantbench.workers.process import serve

if __name__ == "__main__":
    sys.dont_write_bytecode = True  # into the working tree
    serve(lambda target, role, **side: Compiler(SideLibrary(Side(**side)), target).handle)
