//! Which key an operation picks.

use fastrand::Rng;

/// Ranks share a band while they are within one part in this many of its first.
const BAND_RATIO: u64 = 32;

/// Draws ranks from `0..count`, rank `r` with a weight of `(r + 1)` to the power of `-theta`.
///
/// The textbook method takes a `powf` for each draw, a tenth of the cost of a whole get on shm.
/// This one picks a band of ranks from an alias table, and then a rank evenly within it. Each band
/// has its exact share, and the first 64 ranks have a band each.
pub struct Popularity {
    count: u64,
    /// Empty if all ranks are equally likely.
    columns: Vec<Column>,
}

#[derive(Clone, Copy)]
struct Band {
    first: u64,
    len: u64,
}

struct Column {
    /// The chance of the first band, out of 2 to the power of 32.
    threshold: u64,
    bands: [Band; 2],
}

impl Popularity {
    /// `count` must be at least 1, and `theta` at least 0.
    pub fn new(count: u64, theta: f64) -> Self {
        if theta == 0.0 {
            return Self { count, columns: Vec::new() };
        }
        let band = |first: u64| {
            (first < count)
                .then(|| Band { first, len: (first / BAND_RATIO).clamp(1, count - first) })
        };
        let bands: Vec<_> = std::iter::successors(band(0), |b| band(b.first + b.len)).collect();
        // The weight at a band's middle is its mean weight, to within a part in ten thousand.
        let weight =
            |b: &Band| b.len as f64 * (b.first as f64 + (b.len + 1) as f64 / 2.0).powf(-theta);
        let mean = bands.iter().map(weight).sum::<f64>() / bands.len() as f64;
        let mut heights: Vec<f64> = bands.iter().map(|band| weight(band) / mean).collect();

        let mut columns: Vec<_> =
            bands.iter().map(|&band| Column { threshold: 1 << 32, bands: [band; 2] }).collect();
        let (mut short, mut tall): (Vec<_>, Vec<_>) =
            (0..bands.len()).partition(|&i| heights[i] < 1.0);
        while let (Some(low), Some(high)) = (short.pop(), tall.pop()) {
            columns[low].threshold = (heights[low] * 2f64.powi(32)) as u64;
            columns[low].bands[1] = bands[high];
            heights[high] -= 1.0 - heights[low];
            if heights[high] < 1.0 { &mut short } else { &mut tall }.push(high);
        }
        Self { count, columns }
    }

    /// One rank.
    #[inline(always)]
    pub fn draw(&self, random: &mut Rng) -> u64 {
        let word = random.u64(..);
        if self.columns.is_empty() {
            return below(word, self.count);
        }
        let column = &self.columns[below(word, self.columns.len() as u64) as usize];
        let band = column.bands[usize::from(word & 0xffff_ffff >= column.threshold)];
        band.first + below(random.u64(..), band.len)
    }
}

/// Scales a random word to `0..limit`.
#[inline(always)]
pub(crate) fn below(word: u64, limit: u64) -> u64 {
    ((u128::from(word) * u128::from(limit)) >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_exact_distribution() {
        const DRAWS: usize = 400_000;
        for (count, theta) in [(1, 0.99), (1000, 0.0), (100_000, 0.99), (100_000, 1.0), (500, 2.0)]
        {
            let (popularity, mut random) = (Popularity::new(count, theta), Rng::with_seed(1));
            let mut hits = vec![0; count as usize];
            (0..DRAWS).for_each(|_| hits[popularity.draw(&mut random) as usize] += 1);
            let weight = |rank: usize| (rank as f64 + 1.0).powf(-theta);
            let total: f64 = (0..hits.len()).map(weight).sum();
            let mut gap = 0.0;
            for (rank, &hits) in hits.iter().enumerate() {
                gap += f64::from(hits) / DRAWS as f64 - weight(rank) / total;
                assert!(gap.abs() < 0.003, "{gap} at rank {rank} of {count}, theta {theta}");
            }
        }
    }
}
