//! Writes the latencies of runs as an HdrHistogram log.

use std::io;
use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::Report;

/// Writes one interval for each run and kind of latency, tagged with the latency's name.
pub fn write_hdr_log<'a>(
    reports: impl Iterator<Item = &'a Report>,
    out: &mut impl io::Write,
) -> io::Result<()> {
    let mut reports: Vec<_> = reports.collect();
    reports.sort_by_key(|report| report.started);
    let base_time = reports
        .first()
        .map_or_else(SystemTime::now, |first| first.started);
    let mut serializer = V2DeflateSerializer::new();
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("Values are in nanoseconds, and each interval's maximum in milliseconds.")
        .with_start_time(base_time)
        .with_base_time(base_time)
        .with_max_value_divisor(1e6)
        .begin_log_with(out, &mut serializer)?;
    for report in reports {
        let start = report.started.duration_since(base_time).unwrap_or_default();
        let duration = Duration::from_secs_f64(report.duration_s);
        for (name, times_ns) in report.stats.latencies_ns() {
            log.write_histogram(times_ns, start, duration, Tag::new(name))
                .map_err(|error| io::Error::other(error.to_string()))?;
        }
    }
    Ok(())
}
