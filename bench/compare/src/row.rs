//! Results, and whether each meets its target.

use std::fmt::Write;

/// What a row's figure must be.
#[derive(Clone, Copy)]
pub enum Target {
    /// At least this many times the first peer.
    Times(f64),
    /// At least this many times the peer that comes closest.
    TimesFastest(f64),
    /// Faster than the contender with this number.
    AheadOf(usize),
}

/// One kind of work.
pub struct Row {
    pub name: String,
    /// Operations a second in each round: Farleaf's, and then each peer's.
    pub rates: Vec<Vec<f64>>,
    pub target: Target,
}

/// A figure that is counted, not timed.
pub struct Count {
    pub name: String,
    pub figure: String,
    pub target: String,
    pub met: bool,
}

impl Count {
    /// The figure is shown rounded up, so that a miss never looks like its target.
    pub fn at_most(name: &str, figure: f64, most: f64, decimals: usize) -> Self {
        let scale = 10f64.powi(decimals as i32);
        Self {
            name: name.into(),
            figure: format!("{:.decimals$}", (figure * scale).ceil() / scale),
            target: format!("at most {most}"),
            met: figure <= most,
        }
    }
}

#[derive(Default)]
pub struct Table {
    /// Farleaf's heading, and then each peer's.
    pub contenders: Vec<String>,
    pub rows: Vec<Row>,
    pub counts: Vec<Count>,
    /// How it was measured.
    pub method: String,
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

impl Row {
    pub fn rate(&self, contender: usize) -> f64 {
        median(self.rates[contender].iter().copied())
    }

    fn ratios(&self, peer: usize) -> impl Iterator<Item = f64> {
        self.rates[0].iter().zip(&self.rates[peer]).map(|(ours, theirs)| ours / theirs)
    }

    pub fn ratio(&self, peer: usize) -> f64 {
        median(self.ratios(peer))
    }

    /// The contender that the target sets Farleaf against.
    pub fn peer(&self) -> usize {
        match self.target {
            Target::Times(_) => 1,
            Target::TimesFastest(_) => (1..self.rates.len())
                .min_by(|&a, &b| self.ratio(a).total_cmp(&self.ratio(b)))
                .unwrap_or(1),
            Target::AheadOf(peer) => peer,
        }
    }

    pub fn wanted_ratio(&self) -> f64 {
        match self.target {
            Target::Times(times) | Target::TimesFastest(times) => times,
            Target::AheadOf(_) => 1.0,
        }
    }

    fn is_met(&self) -> bool {
        self.ratio(self.peer()) >= self.wanted_ratio()
    }
}

pub fn rate_text(per_second: f64) -> String {
    match per_second {
        1e6.. => format!("{:.2} M", per_second / 1e6),
        1e5.. => format!("{:.0} k", per_second / 1e3),
        1e4.. => format!("{:.1} k", per_second / 1e3),
        _ => format!("{:.2} k", per_second / 1e3),
    }
}

/// Rounded down, so that a miss never looks like its target.
pub fn ratio_text(ratio: f64) -> String {
    format!("{:.2}", (ratio * 100.0).floor() / 100.0)
}

pub fn count_text(count: u64) -> String {
    if count.is_multiple_of(1_000_000) {
        format!("{} million", count / 1_000_000)
    } else {
        count.to_string()
    }
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.counts.is_empty()
    }

    pub fn markdown(&self) -> String {
        let mut text = String::new();
        if !self.rows.is_empty() {
            let (names, columns) = (self.contenders.join(" | "), self.contenders.len() + 2);
            let _ = writeln!(text, "| operations a second | {names} | ratio (range) |");
            let _ = writeln!(text, "|{}", " --- |".repeat(columns));
            text.extend(self.rows.iter().map(|row| self.line(row)));
            text += "\n";
        }
        if !self.counts.is_empty() {
            text += "| count | measured |\n| --- | --- |\n";
            for Count { name, figure, .. } in &self.counts {
                let _ = writeln!(text, "| {name} | {figure} |");
            }
            text += "\n";
        }
        format!("{text}{}\n", self.method)
    }

    fn line(&self, row: &Row) -> String {
        let rates: Vec<_> = (0..row.rates.len()).map(|n| rate_text(row.rate(n))).collect();
        let (peer, ratios) = (&self.contenders[row.peer()], || row.ratios(row.peer()));
        let (low, high) = (ratios().fold(f64::MAX, f64::min), ratios().fold(0.0, f64::max));
        let [ratio, low, high] = [row.ratio(row.peer()), low, high].map(ratio_text);
        let peer = if self.contenders.len() > 2 { format!(" {peer}") } else { String::new() };
        format!("| {} | {} | {ratio}×{peer} ({low} to {high}) |\n", row.name, rates.join(" | "))
    }

    /// A line for each figure that falls short of its target.
    pub fn misses(&self) -> impl Iterator<Item = String> {
        let rows = self.rows.iter().filter(|row| !row.is_met()).map(|row| {
            format!(
                "{}: wanted {:.2}× {}",
                row.name,
                row.wanted_ratio(),
                self.contenders[row.peer()]
            )
        });
        let counts = self.counts.iter().filter(|count| !count.met);
        rows.chain(counts.map(|count| format!("{}: wanted {}", count.name, count.target)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_on_the_median_of_the_ratios_within_rounds() {
        let rates = vec![vec![30.0, 10.0, 16.0], vec![20.0, 10.0, 8.0], vec![31.0, 11.0, 1.0]];
        let judge = |target| Row { name: String::new(), rates: rates.clone(), target }.is_met();
        assert!(judge(Target::Times(1.5)) && !judge(Target::Times(1.55)));
        assert!(judge(Target::TimesFastest(0.96)) && !judge(Target::TimesFastest(1.0)));
        assert!(judge(Target::AheadOf(1)) && !judge(Target::AheadOf(2)));
        assert_eq!(ratio_text(1.499), "1.49");
    }

    #[test]
    fn a_count_just_over_its_target_is_missed_and_looks_it() {
        let [at, over] = [2.0, 2.0001].map(|figure| Count::at_most("", figure, 2.0, 3));
        assert_eq!((at.figure.as_str(), at.met), ("2.000", true));
        assert_eq!((over.figure.as_str(), over.met), ("2.001", false));
    }
}
