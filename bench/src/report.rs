//! The figures of a run, as processes send them to each other and as people and scripts read them.

use std::time::Duration;

use farleaf::Counters;
use farleaf_common::units::format_size;
use serde_json::{Value, json};

use crate::measure::{Latencies, Tally};

/// What went over the fabric, and what the cache saved.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub round_trips: u64,
    pub verbs: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub cache_hits: u64,
    pub cache_misses: u64,
    pub cache_bytes: u64,
    pub lock_retries: u64,
    pub combined_writes: u64,
    pub absorbed_puts: u64,
}

impl Traffic {
    pub fn between(before: &Counters, after: &Counters) -> Self {
        Self {
            round_trips: after.round_trips - before.round_trips,
            verbs: after.verbs - before.verbs,
            bytes_read: after.bytes_read - before.bytes_read,
            bytes_written: after.bytes_written - before.bytes_written,
            cache_hits: after.cache_hits - before.cache_hits,
            cache_misses: after.cache_misses - before.cache_misses,
            cache_bytes: after.cache_bytes,
            lock_retries: after.lock_retries - before.lock_retries,
            combined_writes: after.combined_writes - before.combined_writes,
            absorbed_puts: after.absorbed_puts - before.absorbed_puts,
        }
    }
}

/// One process's figures, as a message.
pub(crate) fn message(tally: &Tally, traffic: &Traffic) -> Value {
    let latencies = tally.latency_ns.0.iter_recorded();
    let latencies = latencies.map(|step| (step.value_iterated_to(), step.count_at_value()));
    json!({
        "ops": tally.ops,
        "wrong_reads": tally.wrong_reads,
        "errors": tally.errors,
        "first_error": tally.first_error,
        "out_of_keys": tally.out_of_keys,
        "seconds": tally.elapsed.as_secs_f64(),
        "latency_ns": Vec::from_iter(latencies),
        "round_trips": traffic.round_trips,
        "verbs": traffic.verbs,
        "bytes_read": traffic.bytes_read,
        "bytes_written": traffic.bytes_written,
        "cache_hits": traffic.cache_hits,
        "cache_misses": traffic.cache_misses,
        "cache_bytes": traffic.cache_bytes,
        "lock_retries": traffic.lock_retries,
        "combined_writes": traffic.combined_writes,
        "absorbed_puts": traffic.absorbed_puts,
    })
}

/// The sum of `field` over `messages`.
pub(crate) fn total(messages: &[Value], field: &str) -> u64 {
    messages.iter().filter_map(|message| message[field].as_u64()).fold(0, u64::saturating_add)
}

/// The figures of some processes, together. Rates are over the longest of their times.
pub(crate) fn combine(messages: &[Value]) -> Value {
    let sum = |field| total(messages, field);
    let ratio = |part: u64, whole: f64| if whole > 0.0 { part as f64 / whole } else { 0.0 };
    let seconds = messages.iter().filter_map(|m| m["seconds"].as_f64()).fold(0.0, f64::max);
    let per_op = |field| ratio(sum(field), sum("ops") as f64);
    let per_second = |field| ratio(sum(field), seconds);
    let Latencies(mut latency) = Latencies::default();
    for pair in messages.iter().filter_map(|message| message["latency_ns"].as_array()).flatten() {
        latency.saturating_record_n(pair[0].as_u64().unwrap_or(0), pair[1].as_u64().unwrap_or(0));
    }
    json!({
        "ops": sum("ops"),
        "ops_per_sec": per_second("ops"),
        "ops_by_node": Value::from_iter(messages.iter().map(|message| message["ops"].as_u64())),
        "elapsed_seconds": seconds,
        "errors": sum("errors"),
        "first_error": messages.iter().find_map(|message| message["first_error"].as_str()),
        "wrong_reads": sum("wrong_reads"),
        "out_of_keys": messages.iter().any(|message| message["out_of_keys"] == true),
        "round_trips_per_op": per_op("round_trips"),
        "verbs_per_op": per_op("verbs"),
        "bytes_read_per_op": per_op("bytes_read"),
        "bytes_written_per_op": per_op("bytes_written"),
        "lock_retries_per_op": per_op("lock_retries"),
        "combined_writes_per_op": per_op("combined_writes"),
        "absorbed_puts_per_op": per_op("absorbed_puts"),
        "round_trips_per_sec": per_second("round_trips"),
        "messages_per_sec": per_second("verbs"),
        "bytes_read_per_sec": per_second("bytes_read"),
        "bytes_written_per_sec": per_second("bytes_written"),
        "cache_hit_rate": ratio(sum("cache_hits"), sum("cache_hits") as f64 + sum("cache_misses") as f64),
        "cache_bytes": messages.iter().filter_map(|message| message["cache_bytes"].as_u64()).max(),
        "latency_ns": {
            "p50": latency.value_at_quantile(0.5),
            "p90": latency.value_at_quantile(0.9),
            "p99": latency.value_at_quantile(0.99),
            "p999": latency.value_at_quantile(0.999),
            "max": latency.max(),
        },
    })
}

/// The lines that end a run, from its [`combine`]d figures and its settings.
pub(crate) fn text(title: &str, report: &Value) -> String {
    let get = |field: &str| report[field].as_f64().unwrap_or(0.0);
    let size = |field| format_size(get(field) as u64);
    let latency =
        |name| time(Duration::from_nanos(report["latency_ns"][name].as_u64().unwrap_or(0)));
    let mut lines = vec![
        format!(
            "{title}: {} ({} in {:.2} s)",
            rate(get("ops_per_sec"), "ops"),
            get("ops"),
            get("elapsed_seconds")
        ),
        format!(
            "  latency     p50 {}, p99 {}, p99.9 {}{}",
            latency("p50"),
            latency("p99"),
            latency("p999"),
            if get("batch") > 1.0 { " for a batch" } else { "" }
        ),
        format!(
            "  each op     {:.2} round trips, {:.0} bytes read, {:.0} bytes written",
            get("round_trips_per_op"),
            get("bytes_read_per_op"),
            get("bytes_written_per_op")
        ),
        format!(
            "  fabric      {}, {}/s read, {}/s written",
            rate(get("messages_per_sec"), "verbs"),
            size("bytes_read_per_sec"),
            size("bytes_written_per_sec")
        ),
    ];
    if report["raw_bytes"].is_null() {
        let hit_rate = 100.0 * get("cache_hit_rate");
        lines
            .push(format!("  cache       {hit_rate:.2}% hit rate, {} in use", size("cache_bytes")));
    }
    lines.push(format!(
        "  checked     {} errors, {} wrong reads",
        get("errors"),
        get("wrong_reads")
    ));
    if let Some(error) = report["first_error"].as_str() {
        lines.push(format!("  first error {error:?}"));
    }
    if report["out_of_keys"] == true {
        lines.push("  it ended early, with no key left to insert or delete".into());
    }
    lines.join("\n")
}

pub(crate) fn rate(per_second: f64, what: &str) -> String {
    match per_second {
        1e6.. => format!("{:.2} M {what}/s", per_second / 1e6),
        1e3.. => format!("{:.1} k {what}/s", per_second / 1e3),
        _ => format!("{per_second:.0} {what}/s"),
    }
}

fn time(time: Duration) -> String {
    if time < Duration::from_micros(1) { format!("{time:?}") } else { format!("{time:.1?}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_add_counts_and_latencies_over_the_longest_time() {
        let node = |ops, seconds, latency, round_trips| {
            let mut tally =
                Tally { ops, elapsed: Duration::from_secs(seconds), ..Tally::default() };
            tally.latency_ns.0.saturating_record_n(latency, ops);
            message(
                &tally,
                &Traffic { round_trips, cache_hits: 3, cache_misses: 1, ..Traffic::default() },
            )
        };
        let report = combine(&[node(900, 1, 50, 900), node(100, 2, 100, 600)]);
        assert_eq!(report["ops_per_sec"], 500.0);
        assert_eq!(report["round_trips_per_op"], 1.5);
        assert_eq!(report["cache_hit_rate"], 0.75);
        assert_eq!([&report["latency_ns"]["p50"], &report["latency_ns"]["p99"]], [50, 100]);
    }
}
