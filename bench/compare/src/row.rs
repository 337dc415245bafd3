//! Results, and whether each meets its target.

use std::fmt::Write;

/// What a row's figure must be.
#[derive(Clone, Copy)]
pub enum Target {
    /// At least this many times the first peer.
    Times(f64),
    /// That, and ahead of every other peer.
    TimesAndAhead(f64),
}

/// One kind of work.
pub struct Row {
    pub name: String,
    /// Operations a second in each round: Farleaf's, and then each peer's.
    pub rates: Vec<Vec<f64>>,
    pub target: Target,
}

/// A figure that is counted, not timed.
pub struct Size {
    pub name: String,
    pub figure: String,
    pub target: String,
    pub met: bool,
}

#[derive(Default)]
pub struct Table {
    /// Farleaf's heading, and then each peer's.
    pub contenders: Vec<String>,
    pub rows: Vec<Row>,
    pub sizes: Vec<Size>,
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

    pub fn wanted_ratio(&self) -> f64 {
        match self.target {
            Target::Times(times) | Target::TimesAndAhead(times) => times,
        }
    }

    fn is_met(&self) -> bool {
        let ahead = !matches!(self.target, Target::TimesAndAhead(_))
            || (2..self.rates.len()).all(|peer| self.ratio(peer) > 1.0);
        self.ratio(1) >= self.wanted_ratio() && ahead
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

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "**missed**" }
}

impl Table {
    pub fn markdown(&self) -> String {
        let mut text = format!(
            "| operations a second | {} | ratio to {} (range) | target | |\n|{}\n",
            self.contenders.join(" | "),
            self.contenders[1],
            " --- |".repeat(self.contenders.len() + 4)
        );
        for row in &self.rows {
            let rates: Vec<_> = (0..row.rates.len()).map(|n| rate_text(row.rate(n))).collect();
            let (low, high) =
                (row.ratios(1).fold(f64::MAX, f64::min), row.ratios(1).fold(0.0, f64::max));
            let [ratio, low, high] = [row.ratio(1), low, high].map(ratio_text);
            let target = match row.target {
                Target::Times(times) => format!("{times:.2}×"),
                Target::TimesAndAhead(times) => format!("{times:.2}×, and ahead of all"),
            };
            let (name, rates, met) = (&row.name, rates.join(" | "), verdict(row.is_met()));
            let _ = writeln!(
                text,
                "| {name} | {rates} | {ratio}× ({low} to {high}) | {target} | {met} |"
            );
        }
        if !self.sizes.is_empty() {
            text += "\n| size | measured | target | |\n| --- | --- | --- | --- |\n";
        }
        for Size { name, figure, target, met } in &self.sizes {
            let _ = writeln!(text, "| {name} | {figure} | {target} | {} |", verdict(*met));
        }
        format!("{text}\n{}\n", self.method)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_on_the_median_of_the_ratios_within_rounds() {
        let rates = vec![vec![30.0, 10.0, 16.0], vec![20.0, 10.0, 8.0], vec![31.0, 11.0, 1.0]];
        let judge = |target| Row { name: String::new(), rates: rates.clone(), target }.is_met();
        assert!(judge(Target::Times(1.5)));
        assert!(!judge(Target::Times(1.55)));
        assert!(!judge(Target::TimesAndAhead(1.5)));
        assert_eq!(ratio_text(1.499), "1.49");
    }
}
