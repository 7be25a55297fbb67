"""The simulated driver with a `release` hook, for which the checkpoint is synced."""

from kubeplug.drivers.simulated import Simulated


class Releasing(Simulated):
    async def release(self, grant):
        pass
