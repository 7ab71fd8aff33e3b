"""With this folder on PYTHONPATH, pytest and every worker start with the card of made_up_card.py. Only for tests."""

import sys
from pathlib import Path

from quantbench.simulator.runtime.library import stand_in

if "-m" in sys.orig_argv:  # a library's own scripts need no torch
    stand_in("sm120")
    sys.path.append(str(Path(__file__).parents[2]))
    from support.made_up_card import MadeUpCard

    CARD = MadeUpCard("sm120")
