"""Prints what the stopwatch charges for 50 ms of each kind, on one core that two busy processes share.

It is a process of its own, since threads that other tests left behind would count as the timed call's helpers.
"""

import json
import os
import subprocess
import threading
import time

from quantbench.runner.timing.stopwatch import time_alone, time_lap

SECONDS = 0.05


def work_for(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def in_a_thread(seconds):
    helper = threading.Thread(target=work_for, args=(seconds,))
    helper.start()
    helper.join()


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    try:
        charged = {
            "work": min(time_lap(work_for, SECONDS).seconds for _ in range(3)),
            "own work": min(time_alone(lambda: work_for(SECONDS)) for _ in range(3)),
            "sleep": time_lap(time.sleep, SECONDS).seconds,
            "a thread's work": time_lap(in_a_thread, SECONDS).seconds,
        }
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    print(json.dumps(charged))
