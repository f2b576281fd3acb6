"""When cron expressions fire, above all around changes of the clocks."""

from datetime import datetime

import pytest

from dagdispatch import DagDispatchError
from dagdispatch.schedules.ticks import Ticks


def at(text):
    return datetime.fromisoformat(text).timestamp()


def following(cron, start, count):
    ticks, moment, found = Ticks(cron, "America/New_York"), at(start), []
    for _ in range(count):
        moment = ticks.after(moment)
        found.append(ticks.text(moment)[5:].replace(":00-", "-"))
    return found


def test_a_time_that_the_clocks_skip_fires_once_as_they_jump():
    assert following("15,30 2 * * *", "2027-03-14T00:00-05:00", 2) == [
        "03-14T03:00-04:00",
        "03-15T02:15-04:00",
    ]


def test_a_time_that_comes_twice_fires_the_first_time():
    assert following("30 1 * * *", "2027-11-07T00:00-04:00", 2) == [
        "11-07T01:30-04:00",
        "11-08T01:30-05:00",
    ]
    assert following("30 1 * * *", "2027-11-07T01:10-05:00", 1) == ["11-08T01:30-05:00"]


def test_an_hourly_schedule_fires_in_every_real_hour():
    assert following("@hourly", "2027-11-07T00:30-04:00", 3) == [
        "11-07T01:00-04:00",
        "11-07T01:00-05:00",
        "11-07T02:00-05:00",
    ]


@pytest.mark.parametrize(
    ("cron", "latest"),
    [
        ("* * * * * *", "2027-06-10T12:34:56"),
        ("0 3 * * *", "2027-06-10T03:00:00"),
        ("0 3 1 1 *", "2027-01-01T03:00:00"),
    ],
)
def test_of_missed_ticks_the_latest_is_found(cron, latest):
    (found,) = Ticks(cron, "UTC").last(1, at("2027-01-01T03:00Z"), at("2027-06-10T12:34:56.5Z"))
    assert found == at(f"{latest}Z")


@pytest.mark.parametrize(
    ("cron", "zone"),
    [("61 * * * *", "UTC"), ("* *", "UTC"), ("0 0 30 2 *", "UTC"), ("² * * * *", "UTC")]
    + [("@daily", zone) for zone in ("Mars/Olympus", "../x", "", "Europe")],
)
def test_a_bad_expression_or_zone_is_refused(cron, zone):
    with pytest.raises(DagDispatchError, match=r"cron expression|time zone"):
        Ticks(cron, zone).after(0)


@pytest.mark.parametrize(
    ("cron", "same"),
    [
        ("30 2 * * sat-sun", "30 2 * * 0,6"),
        ("30 2 * * FRI-mon,wed", "30 2 * * 0,1,3,5,6"),
        ("30 2 * * 6-0", "30 2 * * 0,6"),
        ("@midnight", "0 0 * * *"),
        (" @Annually", "0 0 1 1 *"),
    ],
)
def test_the_usual_spellings_are_read(cron, same):
    start = "2027-01-01T12:00-05:00"
    assert following(cron, start, 8) == following(same, start, 8)
