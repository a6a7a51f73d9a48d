//! Times as `sacct` users type them, and the calendar, both in the local time zone.

use crate::analysis::usage::Calendar;
use chrono::{DateTime, Datelike, Days, Local, Months, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};

const EXAMPLES: &str = "write a time as 2027-01-31, 2027-01-31T08:00, 08:00, today or now-7days";
/// More than any cluster's history.
const MOST_PERIODS: usize = 40_000;

pub fn parse(text: &str) -> Result<DateTime<Local>, String> {
    parse_at(text, Local::now()).ok_or(EXAMPLES.into())
}

/// A bare number is of seconds.
pub fn parse_length(text: &str) -> Result<std::time::Duration, String> {
    let length = humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    length.map_err(|_| "write a length of time as 30s, 90min, 2h or 7d".into())
}

fn parse_at(text: &str, now: DateTime<Local>) -> Option<DateTime<Local>> {
    let (text, today) = (text.trim(), now.date_naive());
    let lower = text.to_lowercase();
    if let Some(offset) = lower.strip_prefix("now") {
        return now.checked_add_signed(if offset.is_empty() { TimeDelta::zero() } else { parse_offset(offset)? });
    }
    if let Ok(zoned) = DateTime::parse_from_rfc3339(text) {
        return Some(zoned.into());
    }
    let named = match lower.as_str() {
        "today" | "midnight" => Some(today.and_time(NaiveTime::MIN)),
        "yesterday" => Some((today - Days::new(1)).and_time(NaiveTime::MIN)),
        "tomorrow" => Some((today + Days::new(1)).and_time(NaiveTime::MIN)),
        "noon" => today.and_hms_opt(12, 0, 0),
        _ => None,
    };
    let time = |text: &str| {
        ["%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p"]
            .iter()
            .find_map(|form| NaiveTime::parse_from_str(&text.replace(' ', ""), form).ok())
    };
    let date = |text: &str| {
        let year = today.year();
        // Years have four digits in the first two; the rest are month first, as in sacct.
        let forms = [
            (text.to_owned(), "%Y-%m-%d"),
            (format!("{text}-01"), "%Y-%m-%d"),
            (text.replace('.', "/"), "%m/%d/%y"),
            (format!("{}/{year}", text.replace('.', "/")), "%m/%d/%Y"),
        ];
        forms
            .iter()
            .find_map(|(text, form)| NaiveDate::parse_from_str(text, form).ok().filter(|date| date.year() >= 1970))
    };
    let with_time = || {
        let (day, clock) =
            text.split_once(['T', 't', ' ']).or_else(|| text.split_once('-').filter(|(day, _)| day.contains('/')))?;
        Some(date(day)?.and_time(time(clock)?))
    };
    local(
        named
            .or_else(with_time)
            .or_else(|| Some(date(text)?.and_time(NaiveTime::MIN)))
            .or_else(|| Some(today.and_time(time(text)?)))?,
    )
}

/// `-7days`. Any start of a unit's name will do, and without one the count is of seconds.
fn parse_offset(offset: &str) -> Option<TimeDelta> {
    let offset = offset.replace(' ', "");
    let (count, unit) = offset.split_at(offset.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(offset.len()));
    let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
    let (_, unit_s) = units.into_iter().find(|(name, _)| name.starts_with(unit))?;
    TimeDelta::try_seconds(count.parse::<i64>().ok().filter(|_| count.starts_with(['+', '-']))?.checked_mul(unit_s)?)
}

/// When the clocks go back, the first of the two times; when they go forward, the time after the leap.
fn local(time: NaiveDateTime) -> Option<DateTime<Local>> {
    (0..3).find_map(|hours| (time + TimeDelta::hours(hours)).and_local_timezone(Local).earliest())
}

/// The days or the months from one Unix time to another.
pub fn calendar(by_month: bool, first_s: i64, last_s: i64) -> Calendar {
    let first = DateTime::from_timestamp(first_s, 0).map(|time| time.with_timezone(&Local).date_naive());
    let first = first.and_then(|day| if by_month { day.with_day(1) } else { Some(day) });
    let days =
        std::iter::successors(
            first,
            |day| if by_month { day.checked_add_months(Months::new(1)) } else { day.succ_opt() },
        );
    let named = days.filter_map(|day| {
        Some((
            local(day.and_time(NaiveTime::MIN))?.timestamp(),
            day.format(if by_month { "%Y-%m" } else { "%Y-%m-%d" }).to_string(),
        ))
    });
    Calendar { starts: named.take_while(|(start_s, _)| *start_s <= last_s).take(MOST_PERIODS).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_read_as_in_sacct() {
        let now = local("2027-02-10T15:30:00".parse().unwrap()).unwrap();
        for (typed, meant) in [
            ("2027-01-31", "2027-01-31T00:00:00"),
            ("2027-01-31T08:00", "2027-01-31T08:00:00"),
            ("2027-01-31 08:00:05", "2027-01-31T08:00:05"),
            ("2027-01", "2027-01-01T00:00:00"),
            ("01/31", "2027-01-31T00:00:00"),
            ("01/31/26-08:00", "2026-01-31T08:00:00"),
            ("8:05 PM", "2027-02-10T20:05:00"),
            ("now-7days", "2027-02-03T15:30:00"),
            ("NOW-2h", "2027-02-10T13:30:00"),
            ("now-90", "2027-02-10T15:28:30"),
            ("today", "2027-02-10T00:00:00"),
        ] {
            assert_eq!(parse_at(typed, now).map(|time| time.naive_local()), meant.parse().ok(), "{typed}");
        }
        for typed in ["", "31/01/27", "2027-02-30", "now-1month", "now7days", "now-99999999999999999weeks", "01-02-03"]
        {
            assert_eq!(parse_at(typed, now), None, "{typed}");
        }
    }
}
