//! What share of a run each kind of operation has.

/// A kind of operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Gets a key that is there.
    Read,
    /// Gets a key, favouring those inserted last.
    ReadLatest,
    /// Puts a new value under a key that is there.
    Update,
    /// Puts a key that is not there.
    Insert,
    /// Deletes a key that is there.
    Delete,
    /// Reads a fixed number of entries, from a key that is there.
    Scan,
    /// Reads from one to that number of entries.
    ShortScan,
    /// Gets a key, then updates it.
    ReadModifyWrite,
}

/// Kinds of operation, each with its percentage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mix(Vec<(Op, u8)>);

impl Mix {
    /// These shares, and updates for the rest. `None` if they add up to over 100.
    pub fn new(shares: &[(Op, u8)]) -> Option<Self> {
        let updates = shares.iter().try_fold(100u8, |left, share| left.checked_sub(share.1))?;
        let all = shares.iter().copied().chain([(Op::Update, updates)]);
        Some(Self(all.filter(|share| share.1 > 0).collect()))
    }

    /// Nothing but `op`.
    pub fn only(op: Op) -> Self {
        Self(vec![(op, 100)])
    }

    /// One of YCSB's core workloads, `A` to `F`.
    pub fn ycsb(letter: char) -> Option<Self> {
        Self::new(match letter {
            'A' => &[(Op::Read, 50)],
            'B' => &[(Op::Read, 95)],
            'C' => &[(Op::Read, 100)],
            'D' => &[(Op::ReadLatest, 95), (Op::Insert, 5)],
            'E' => &[(Op::ShortScan, 95), (Op::Insert, 5)],
            'F' => &[(Op::Read, 50), (Op::ReadModifyWrite, 50)],
            _ => return None,
        })
    }

    /// The percentage that `op` has.
    pub fn share(&self, op: Op) -> u8 {
        self.0.iter().filter(|share| share.0 == op).map(|share| share.1).sum()
    }

    /// Each kind that has a share, by name.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, u8)> {
        self.0.iter().map(|&(op, share)| {
            let name = match op {
                Op::Read | Op::ReadLatest => "reads",
                Op::Update => "updates",
                Op::Insert => "inserts",
                Op::Delete => "deletes",
                Op::Scan | Op::ShortScan => "scans",
                Op::ReadModifyWrite => "read-modify-writes",
            };
            (name, share)
        })
    }

    /// A hundred operations in these proportions.
    pub(super) fn deck(&self) -> [Op; 100] {
        let mut ops = self.0.iter().flat_map(|&(op, share)| std::iter::repeat_n(op, share.into()));
        std::array::from_fn(|_| ops.next().unwrap_or(Op::Update))
    }
}
