"""Tests the order in which `WeightedSemaphore` grants reservations."""

import asyncio
import functools
import random

from quantmill.service.http.semaphore import WeightedSemaphore


def run_in_event_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


def request_memory(semaphore, limit, total=None):
    reservation = semaphore.add_reservation(limit)
    semaphore.acquire(reservation, limit if total is None else total)
    return reservation


@run_in_event_loop
async def test_stream_of_small_requests_does_not_starve_a_large_one():
    for large_bytes in (100, 128):
        semaphore = WeightedSemaphore(128)
        small_requests = [request_memory(semaphore, 4) for _ in range(10)]
        large = request_memory(semaphore, large_bytes)
        for _ in range(12):
            semaphore.release(small_requests.pop(0))
            small_requests.append(request_memory(semaphore, 4))
        assert large.held == large_bytes


@run_in_event_loop
async def test_waiters_are_served_in_order_of_arrival():
    semaphore = WeightedSemaphore(128)
    requests = [request_memory(semaphore, size) for size in (60, 100, 60, 90)]
    for expected_index in range(4):
        assert [index for index, request in enumerate(requests) if request.held] == [expected_index]
        semaphore.release(requests[expected_index])


@run_in_event_loop
async def test_small_request_backfills_while_waiter_is_blocked_by_slow_sender():
    semaphore = WeightedSemaphore(128)
    slow, waiting = request_memory(semaphore, 128, 2), request_memory(semaphore, 128, 2)
    assert (slow.held, waiting.held, request_memory(semaphore, 4).held) == (2, 0, 4)


@run_in_event_loop
async def test_growing_reservations_never_deadlock_or_exceed_capacity():
    for seed in range(100):
        rng, semaphore, futures = random.Random(seed), WeightedSemaphore(128), {}
        limits = [rng.choice([1, 5, 40, 70, 128]) for _ in range(20)]
        while limits or futures:
            if limits and (not futures or rng.random() < 0.3):
                futures[semaphore.add_reservation(limits.pop())] = None
            runnable = [request for request, future in futures.items() if future is None or future.done()]
            assert runnable
            request = rng.choice(runnable)
            if request.held == request.limit:
                semaphore.release(request)
                del futures[request]
            else:
                futures[request] = semaphore.acquire(request, min(request.limit, request.held + rng.randint(1, 30)))
            assert semaphore.used == sum(request.held for request in futures) <= 128
