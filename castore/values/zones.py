"""The time zones of dateutil and pytz, as a list that starts with the kind of zone."""

import datetime as dt
import os
from typing import Any

from castore.values import classes
from castore.values.refusals import Refused

_SECOND = dt.timedelta(seconds=1)


def describe(zone: Any) -> list[Any]:
    package = type(zone).__module__.partition(".")[0]
    form = {"dateutil": _of_dateutil, "pytz": _of_pytz}.get(package, lambda _: None)(zone)
    if form is None:
        raise Refused(
            f"a time with a {type(zone).__name__} zone",
            "convert it first, with `.astimezone(datetime.UTC)` or a `zoneinfo.ZoneInfo`",
        )
    return form


def _of_dateutil(zone: Any) -> list[Any] | None:
    match type(zone).__name__:
        case "tzutc":
            return ["dateutil.utc"]
        case "tzlocal":
            return ["dateutil.local"]
        case "tzoffset":
            return ["dateutil.offset", zone.tzname(None), zone.utcoffset(None) / _SECOND]
        case "tzstr" if zone == _dateutil().tzstr(zone._s):
            return ["dateutil.rule", zone._s]
        case "tzfile":
            for path in (zone._filename, os.path.realpath(zone._filename)):
                if _dateutil_named(key := path.rpartition("zoneinfo/")[2]) == zone:
                    return ["dateutil.named", key]
            if zone == _dateutil().gettz():  # /etc/localtime, where it is a copy and not a link
                return ["dateutil.local"]
    return None


def _of_pytz(zone: Any) -> list[Any] | None:
    if hasattr(zone, "_tzinfos"):  # pytz has an object for each offset that a place has had
        offsets = [zone._utcoffset / _SECOND, zone._dst / _SECOND]
        return ["pytz.named", zone.zone, *offsets, zone._tzname]
    if zone.zone:
        return ["pytz.named", zone.zone]
    return ["pytz.offset", zone.utcoffset(None) // dt.timedelta(minutes=1)]


def rebuild(form: list[Any]) -> Any:
    """The zone, or None if this machine's database does not have it."""
    match form:
        case ["dateutil.utc"]:
            return _dateutil().tzutc()
        case ["dateutil.local"]:
            return _dateutil().tzlocal()
        case ["dateutil.offset", name, seconds]:
            return _dateutil().tzoffset(name, seconds * _SECOND)
        case ["dateutil.rule", str(rule)]:
            return _dateutil().tzstr(rule)
        case ["dateutil.named", str(key)]:
            return _dateutil_named(key)
        case ["pytz.offset", minutes]:
            return _pytz().FixedOffset(minutes)
        case ["pytz.named", str(key), *_] if key not in _pytz().all_timezones_set:
            return None
        case ["pytz.named", key]:
            return _pytz().timezone(key)
        case ["pytz.named", key, offset_s, dst_s, name]:
            variants = getattr(_pytz().timezone(key), "_tzinfos", {})
            return variants.get((offset_s * _SECOND, dst_s * _SECOND, name))
    raise ValueError(f"an unknown kind of time zone, {form!r:.60}")


def _dateutil_named(key: str) -> Any:
    is_path = os.path.isabs(key) or key.startswith(":") or ".." in key  # gettz would open it
    return None if is_path else _dateutil().gettz(key)


def _dateutil() -> Any:
    return classes.library("dateutil.tz", "a time zone")


def _pytz() -> Any:
    return classes.library("pytz", "a time zone")
