"""Times keep their zones, whichever library made them."""

import datetime as dt
import time

import dateutil.parser
import pytest
import pytz
from dateutil import tz

import castore
from castore.values import decoding, encoding

REPEATED = dt.datetime(2026, 11, 1, 1, 30)  # New York has this minute twice
NEW_YORK = pytz.timezone("America/New_York")


@pytest.mark.parametrize(
    "value",
    [
        REPEATED.replace(tzinfo=tz.tzutc()),
        REPEATED.replace(tzinfo=tz.tzlocal()),
        REPEATED.replace(tzinfo=tz.tzoffset("BRST", -10800)),
        REPEATED.replace(tzinfo=tz.tzstr("EST5EDT")),
        REPEATED.replace(tzinfo=tz.gettz("America/New_York")),
        REPEATED.replace(tzinfo=tz.gettz("America/New_York"), fold=1),
        dateutil.parser.parse("2026-01-01T10:00:00+02:00"),
        dt.time(9, tzinfo=tz.gettz("Europe/Paris")),
        NEW_YORK.localize(REPEATED, is_dst=True),
        NEW_YORK.localize(REPEATED, is_dst=False),
        REPEATED.replace(tzinfo=NEW_YORK),
        REPEATED.replace(tzinfo=pytz.utc),
        REPEATED.replace(tzinfo=pytz.timezone("Etc/GMT+5")),
        REPEATED.replace(tzinfo=pytz.FixedOffset(-330)),
        dt.time(9, tzinfo=NEW_YORK),
    ],
    ids=repr,
)
def test_a_time_comes_back_with_its_zone(value):
    back = decoding.decode(encoding.encode(value, "it"))
    assert (back.isoformat(), back.tzname()) == (value.isoformat(), value.tzname())
    assert (back.tzinfo, back.fold) == (value.tzinfo, value.fold)


def test_a_local_time_is_the_same_instant_on_a_host_in_another_zone():
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", "AAA-9")
            time.tzset()
            plain = encoding.encode(REPEATED.replace(tzinfo=tz.tzlocal()), "it")
            patch.setenv("TZ", "BBB+3")
            time.tzset()
            assert decoding.decode(plain).isoformat() == "2026-11-01T01:30:00+09:00"
    finally:
        time.tzset()


def test_a_zone_with_rules_of_its_own_is_refused():
    with pytest.raises(castore.Unstorable, match=r"tzrange zone\nhint: .*astimezone"):
        encoding.encode(REPEATED.replace(tzinfo=tz.tzrange("A", 3600, "B")), "it")
