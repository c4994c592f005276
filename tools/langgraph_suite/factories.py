"""Savers to run the suite on."""

from castore.langgraph import CastoreSaver


def castore(tmp_dir):
    return CastoreSaver(tmp_dir)


class _Lossy(CastoreSaver):
    def put_writes(self, *_, **__):
        pass

    async def aput_writes(self, *_, **__):
        pass


def lossy(tmp_dir):
    """Forgets pending writes. The suite has to fail on it, which shows that it can fail."""
    return _Lossy(tmp_dir)
