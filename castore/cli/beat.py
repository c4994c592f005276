"""`beat` and `daemon`."""

import logging
import signal
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

import click

from castore.cli import common, output
from castore.errors import Error, UsageError
from castore.heartbeat.app import App
from castore.heartbeat.beating import Heartbeat
from castore.heartbeat.ledger import describe
from castore.heartbeat.workers import Workers
from castore.storage.root import Root
from castore.text import printable

_GRACE_S = 30


def _app(modules: tuple[str, ...]) -> App | None:
    with common.users_code():
        app = App(modules) if modules else None
        if app:
            app.find("")  # loads the plugins, so that a broken one fails here
        return app


@click.command()
@common.app_option
@click.option("--workers", type=click.IntRange(1, 1024), default=1, help="Processes. Default: 1.")
@common.json_option
def beat(apps: tuple[str, ...], workers: int, as_json: bool) -> None:
    """Make one beat, and wait for what it starts. With no app, only tidy."""
    root, pool = common.open_root(), Workers(workers)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = Heartbeat(root, _app(apps), pool).beat(waiting=True)
    finally:
        pool.stop(_GRACE_S)
    output.result(as_json, report, f"beat {report.number}: {describe(report) or 'nothing to do'}")
    for problem in report.problems:
        output.complain(problem)
    if report.problems:
        raise SystemExit(1)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n")


@click.command()
@common.app_option
@click.option("--workers", type=click.IntRange(1, 1024), default=4, help="Processes. Default: 4.")
@click.option("--interval", callback=common.duration, help="Between beats. Default: the config's.")
@click.option(
    "--grace", default="30s", callback=common.duration, help="For steps to end on SIGTERM."
)
@click.option("--dask", metavar="ADDRESS", help="Run handlers on this Dask scheduler's workers.")
@click.option("--metrics-port", type=click.IntRange(0, 65535), help="Serve Prometheus metrics.")
@click.option("--metrics-host", default="127.0.0.1", help="Their address. Default: loopback.")
def daemon(
    apps: tuple[str, ...],
    workers: int,
    interval: float | None,
    grace: float,
    dask: str | None,
    metrics_port: int | None,
    metrics_host: str,
) -> None:
    """Beat until stopped, waking at once for new work."""
    from castore.heartbeat.daemon import Daemon, logger

    root, app = common.open_root(), _app(apps)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if metrics_port is not None:
        logger.info("metrics at %s", _serve_metrics(root, metrics_host, metrics_port))
    with _dask(dask) if dask else Workers(workers) as executor:
        loop = Daemon(root, app, executor, interval)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.stop())
        loop.run()
        logger.info("stopping")
        if isinstance(executor, Workers):
            executor.stop(grace, hurry=lambda: loop.stop_requests > 1)


def _serve_metrics(root: Root, host: str, port: int) -> str:
    from prometheus_client import start_http_server

    from castore.heartbeat.metrics import registry

    try:
        server, _ = start_http_server(port, host, registry(root))
    except OSError as error:
        raise Error(
            f"can't serve metrics on {host}:{port}: {error.strerror}",
            hint="choose another --metrics-port",
        ) from None
    return f"http://{host}:{server.server_port}/metrics"


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--dask needs Dask", hint="install castore with [dask]") from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(
            f"can't reach a Dask scheduler at {address}: {error}",
            hint="give the address that `dask scheduler` printed",
        ) from None
    with client:
        yield client.get_executor(pure=False)
