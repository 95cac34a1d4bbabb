"""A weighted FIFO semaphore whose reservations grow incrementally without deadlock."""

import asyncio
from dataclasses import dataclass

# While earlier requests block the first waiter, later ones may use at least `capacity // _BACKFILL_DIVISOR`.
_BACKFILL_DIVISOR = 16


@dataclass(eq=False)
class Reservation:
    semaphore: "WeightedSemaphore"
    # The upper bound of `held`.
    limit: int
    held: int = 0


class WeightedSemaphore:
    """Not thread-safe: use it only from the event loop.

    A reservation grows as its body arrives, so a slow sender does not hold its whole declared size. As in the banker's
    algorithm, an increase is granted only if `limit - held` is free, so at least one request can always finish.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        # In order of arrival.
        self._reservations: dict[Reservation, None] = {}
        self._waiters: dict[Reservation, tuple[int, asyncio.Future[None]]] = {}

    def add_reservation(self, limit: int) -> Reservation:
        reservation = Reservation(self, limit)
        self._reservations[reservation] = None
        return reservation

    def acquire(self, reservation: Reservation, total: int) -> asyncio.Future[None] | None:
        """Grows `reservation` to `total`. Returns None if granted immediately, else a future for the grant."""
        if total <= reservation.held:
            return None
        if not self._waiters and self._can_grant(reservation):
            self._set_held_amount(reservation, total)
            return None
        grant_future = asyncio.get_running_loop().create_future()
        self._waiters[reservation] = total, grant_future
        self._wake_waiters()
        return None if grant_future.done() else grant_future

    def release(self, reservation: Reservation) -> None:
        """Frees the amount that `reservation` holds, and removes it from the wait queue."""
        self._set_held_amount(reservation, 0)
        del self._reservations[reservation]
        self._waiters.pop(reservation, None)
        if self._waiters:
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        """A waiter that already holds memory skips the queue, because earlier waiters may need it to finish."""
        earlier_bytes, backfill_limit = 0, self.capacity
        for reservation in self._reservations:
            if reservation in self._waiters:
                is_eligible = reservation.held or self.used + reservation.limit <= backfill_limit
                if is_eligible and self._can_grant(reservation):
                    total, grant_future = self._waiters.pop(reservation)
                    self._set_held_amount(reservation, total)
                    grant_future.set_result(None)
                else:
                    backfill_limit = min(backfill_limit, self._get_backfill_limit(reservation, earlier_bytes))
            earlier_bytes += reservation.held

    def _get_backfill_limit(self, waiter: Reservation, earlier_bytes: int) -> int:
        """Returns the highest `used` up to which requests that arrived after `waiter` may start ahead of it."""
        if earlier_bytes + waiter.limit <= self.capacity:
            return self.capacity - waiter.limit + waiter.held
        # `waiter` is blocked by earlier requests, which may be slow, so allow some backfill.
        return earlier_bytes + waiter.held + max(self.capacity - waiter.limit, self.capacity // _BACKFILL_DIVISOR)

    def _can_grant(self, reservation: Reservation) -> bool:
        return self.used + reservation.limit - reservation.held <= self.capacity

    def _set_held_amount(self, reservation: Reservation, total: int) -> None:
        self.used += total - reservation.held
        reservation.held = total
