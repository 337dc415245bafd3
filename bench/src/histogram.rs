//! Latencies, kept to about 1% in a form that processes can add up.

use std::collections::BTreeMap;

/// A value keeps this many of its leading bits.
const PRECISION_BITS: u32 = 7;
const BUCKETS: usize = (66 - PRECISION_BITS as usize) << (PRECISION_BITS - 1);

/// How often each value was seen.
#[derive(Clone, Debug)]
pub(crate) struct Histogram(Vec<u64>);

impl Default for Histogram {
    fn default() -> Self {
        Self(vec![0; BUCKETS])
    }
}

impl Histogram {
    /// Counts `value` `times` over.
    #[inline]
    pub fn record(&mut self, value: u64, times: u64) {
        let shift = (64 - value.leading_zeros()).saturating_sub(PRECISION_BITS);
        let bucket =
            &mut self.0[((shift as usize) << (PRECISION_BITS - 1)) + (value >> shift) as usize];
        *bucket = bucket.saturating_add(times);
    }

    /// The middle of each bucket that is not empty, and its count.
    pub fn counts(&self) -> BTreeMap<u64, u64> {
        let middle = |bucket: usize| {
            let shift = (bucket >> (PRECISION_BITS - 1)).saturating_sub(1);
            (((bucket - (shift << (PRECISION_BITS - 1))) as u64) << shift) + (1 << shift >> 1)
        };
        let used = self.0.iter().enumerate().filter(|(_, count)| **count > 0);
        used.map(|(bucket, &count)| (middle(bucket), count)).collect()
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(sum, count)| *sum = sum.saturating_add(*count));
    }

    /// The least value that `fraction` of all are no greater than, or 0 if there are none.
    pub fn quantile(&self, fraction: f64) -> u64 {
        let counts = self.counts();
        let mut left = counts.values().map(|&count| count as f64).sum::<f64>() * fraction;
        let reached = counts.into_iter().find(|&(_, count)| {
            left -= count as f64;
            left <= 0.0
        });
        reached.map_or(0, |(value, _)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_value_comes_back_within_one_percent() {
        for value in
            (0..300).chain((8..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit])).chain([u64::MAX])
        {
            let mut histogram = Histogram::default();
            histogram.record(value, 1);
            let found = histogram.quantile(0.5);
            assert!(found.abs_diff(value) <= value / 100, "{value} came back as {found}");
        }
    }

    #[test]
    fn quantiles_are_of_the_sum() {
        let (mut fast, mut slow) = (Histogram::default(), Histogram::default());
        fast.record(10, 990);
        slow.record(100, 10);
        fast.add(&slow);
        assert_eq!([0.5, 0.99, 0.999].map(|fraction| fast.quantile(fraction)), [10, 10, 100]);
        assert_eq!(Histogram::default().quantile(0.5), 0);
    }
}
