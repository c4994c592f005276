"""A claim that lasts until the background saves made under it have landed."""

from castore import units
from castore.storage.root import Root
from castore.threads.claims import Claim, Lease
from castore.training import background


class _PatientLease(Lease):
    def __init__(self, root: Root, name: str) -> None:
        super().__init__(root, name)
        self._root, self._name = root, name

    def release(self) -> None:
        try:
            background.wait(self._root, self._name)
        finally:
            super().release()


class PatientClaim(Claim):
    def __init__(self, root: Root, name: str, wait: units.Duration) -> None:
        super().__init__(root, name, wait)
        self._lease = _PatientLease(root, name)

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        try:
            if saves := background.under_way(self._root, self._name):
                await asyncio.wait(map(asyncio.wrap_future, saves))
        finally:
            await super().__aexit__()
