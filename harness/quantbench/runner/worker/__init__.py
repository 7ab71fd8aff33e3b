"""What all workers share. Kernels run in worker processes, so that nothing a kernel does can lose a run.

suite/, ab/, simulated/ and ranks/ each have a worker of their own, in the same three files:

    client.py  ->  parent.py  ==  a line of JSON  ==>  child.py  ->  requests.py  ->  worker.py
    (in pytest or the CLI)                             (in the worker's process)
"""
