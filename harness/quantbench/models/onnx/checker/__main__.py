"""Started as a script, this folder is not a package until it is imported as one."""

import sys
from importlib import import_module
from pathlib import Path

folder = Path(__file__).resolve().parent
sys.path.append(str(folder.parent))
try:
    script = import_module(f"{folder.name}.script")
except ImportError as error:
    print(f"ERROR: {sys.executable} lacks a package ({error}): pip install onnxruntime numpy there", file=sys.stderr)
    sys.exit(2)
sys.exit(script.main())
