"""Sending a load: from a fixed number of clients, or at the times of an open loop."""

import asyncio
import gc
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import httpx
from tqdm import tqdm

from quantbench.models.latency.arrivals import Arrivals
from quantbench.models.latency.client_limits import naming_thread_limit
from quantbench.models.latency.discovery import Server
from quantbench.models.latency.stream import Failure, Reply, complete
from quantbench.models.latency.workload import Workload
from quantbench.runner.timing.stopwatch import seconds_waited


@dataclass
class Traffic:
    replies: list[Reply] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    busy: float = 0.0  # the share of the time for which this thread was computing, or waiting for a core


def send_load(server: Server, workload: Workload, load: int | Arrivals, rounds: int, doing: str) -> Traffic:
    """A load of so many clients sends `rounds` requests from each. Raises the first Failure if none succeeds."""
    traffic, count = Traffic(), load.requests if isinstance(load, Arrivals) else load * rounds
    if not count:
        return traffic
    bodies = workload.bodies(count, server.engine, server.model_id)

    async def one_client(client: httpx.AsyncClient, own: Sequence[bytes], due: float = 0.0) -> None:
        async with client:
            for body in own:
                try:
                    reply = await complete(client, server.endpoint, body, workload.timeout, workload.output_len)
                    traffic.replies.append(replace(reply, due=due))
                except Failure as failure:
                    traffic.failures.append(failure)
                    if failure.is_stall and not traffic.replies:
                        return  # a server that hangs costs one timeout, not one for each request
                progress.update()

    async def closed_loop(concurrency: int) -> None:
        # A pool for each, since httpx searches the whole of a pool for every request.
        clients = [server.endpoint.client() for _ in range(concurrency)]
        busy = _busy_share()
        await asyncio.gather(*(one_client(client, bodies[i::concurrency]) for i, client in enumerate(clients)))
        traffic.busy = busy()

    async def open_loop(times: list[float]) -> None:
        requests, busy, start = [], _busy_share(), time.perf_counter()
        for offset, body in zip(times, bodies, strict=True):
            await asyncio.sleep(start + offset - time.perf_counter())  # from the start, so that no delay adds up
            requests.append(asyncio.create_task(one_client(server.endpoint.client(), [body], start + offset)))
        await asyncio.gather(*requests)
        traffic.busy = busy()

    pace = 0.2 if sys.stderr.isatty() else 20
    with tqdm(total=count, desc=doing, unit="request", delay=pace, mininterval=pace) as progress:
        gc.freeze()  # a collection that walks all of torch's objects, under pytest, would pass for a slow token
        try:
            with naming_thread_limit():
                asyncio.run(open_loop(load.times()) if isinstance(load, Arrivals) else closed_loop(load))
        finally:
            gc.unfreeze()
    if not traffic.replies:
        raise traffic.failures[0]
    return traffic


def _busy_share() -> Callable[[], float]:
    """From now until it is called. A client that waits for a core reads its chunks as late as one that computes."""
    wall, busy = time.perf_counter(), time.thread_time() + seconds_waited()
    return lambda: (time.thread_time() + seconds_waited() - busy) / (time.perf_counter() - wall)
