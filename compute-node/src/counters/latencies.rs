//! How long calls took, and all of a client's figures as text for Prometheus.

use std::fmt::Write;
use std::time::Duration;

use super::{Count, Counters, Tallies};

/// The bounds are 1 µs, and then four times the one before, up to about 4 s.
const BOUNDS: usize = 12;

/// What is timed.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    Get,
    Write,
}

/// One thread's times for one kind of call.
#[derive(Default)]
pub(crate) struct Histogram {
    /// The last is for those beyond every bound.
    buckets: [Count; BOUNDS + 1],
    nanos: Count,
}

impl Histogram {
    pub fn add(&self, time: Duration) {
        let nanos = time.as_nanos() as usize;
        let bucket = (0..BOUNDS).position(|power| nanos <= 1000 << (2 * power));
        self.buckets[bucket.unwrap_or(BOUNDS)].add(1);
        self.nanos.add(nanos);
    }
}

pub(crate) fn render(counters: &Counters, tallies: &Tallies) -> String {
    let mut text = String::new();
    let mut family = |name: &str, kind: &str, help: &str, samples: &[(String, String)]| {
        let name = format!("farleaf_client_{name}");
        let _ = writeln!(text, "# HELP {name} {}\n# TYPE {name} {kind}", help.trim());
        samples.iter().for_each(|(tail, value)| _ = writeln!(text, "{name}{tail} {value}"));
    };
    let plain = |value: u64| [(String::new(), value.to_string())];
    for (name, help, value) in counters.described() {
        family(&format!("{name}_total"), "counter", help, &plain(value));
    }
    family("cache_bytes", "gauge", "What the index cache holds.", &plain(counters.cache_bytes));

    let mut samples = Vec::new();
    for (call, name) in [(Call::Get, "get"), (Call::Write, "write")] {
        let sum = |part: &dyn Fn(&Histogram) -> &Count| -> u64 {
            tallies.all().map(|tally| part(&tally.latencies[call as usize]).get()).sum()
        };
        let mut count = 0;
        for bucket in 0..=BOUNDS {
            count += sum(&|histogram| &histogram.buckets[bucket]);
            let bound = match bucket {
                BOUNDS => "+Inf".to_owned(),
                _ => (f64::from(1 << (2 * bucket)) / 1e6).to_string(),
            };
            samples.push((format!("_bucket{{call=\"{name}\",le=\"{bound}\"}}"), count.to_string()));
        }
        let seconds = sum(&|histogram| &histogram.nanos) as f64 / 1e9;
        samples.push((format!("_sum{{call=\"{name}\"}}"), seconds.to_string()));
        samples.push((format!("_count{{call=\"{name}\"}}"), count.to_string()));
    }
    let help = "Gets and writes of one key, but for those done at once on shared memory.";
    family("call_seconds", "histogram", help, &samples);
    text
}
