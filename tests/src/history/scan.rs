//! The promise of a scan: keys in order, each at most once; every key that is present throughout;
//! and for each, a value that the key held during the scan.
//!
//! The last two say that, for each key on its own, the scan acts as one get that lasts as long as
//! the scan does. So they are checked by adding those gets to the keys' histories.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};

use super::{Found, Left, Operation};

/// One scan, and all that it yielded.
#[derive(Clone, Debug, Hash)]
pub struct Scan {
    /// Who ran it, for reports.
    pub client: u32,
    /// A time before it began.
    pub start: u64,
    /// A time after its last entry.
    pub end: u64,
    /// The keys it asked for.
    pub range: (Bound<Vec<u8>>, Bound<Vec<u8>>),
    /// Whether it ran from the greatest key down.
    pub reverse: bool,
    /// What it yielded, in order.
    pub entries: Vec<(Vec<u8>, Found)>,
    /// Whether it reached the end of its range. If not, it says nothing of keys past its last.
    pub exhausted: bool,
}

impl Scan {
    pub(super) fn check_and_add_reads(
        &self,
        keys: &mut BTreeMap<Vec<u8>, Vec<Operation>>,
    ) -> Result<(), String> {
        let mut previous = None;
        for (key, _) in &self.entries {
            let in_order = previous
                .replace(key)
                .is_none_or(|previous| if self.reverse { key < previous } else { key > previous });
            let fault = match () {
                () if !in_order => "twice or out of order",
                () if !self.range.contains(key) => "from outside its range",
                () if !keys.contains_key(key) => "that nobody wrote",
                () => continue,
            };
            let Self { client, start, end, .. } = self;
            let key = key.escape_ascii();
            return Err(format!("client {client}'s scan {start}..{end} yielded \"{key}\" {fault}"));
        }

        let mut entries = self.entries.iter().peekable();
        let mut in_range = keys.iter_mut().filter(|(key, _)| self.range.contains(key));
        while let Some((key, operations)) =
            if self.reverse { in_range.next_back() } else { in_range.next() }
            && (self.exhausted || entries.peek().is_some())
        {
            let found = entries.next_if(|entry| entry.0 == *key).map_or(Found::Nothing, |e| e.1);
            let (client, start, end) = (self.client, self.start, Some(self.end));
            operations.push(Operation { client, start, end, found, left: Left::Unchanged });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::{History, Value};
    use super::*;

    /// Checks a scan, from time 10 to 20, of a tree where `a` and `c` stay and `b` goes at `b_goes`.
    fn verdict(keys: &str, reverse: bool, exhausted: bool, b_goes: u64) -> Result<(), String> {
        let mut history = History::default();
        let write = |start, left| Operation {
            client: 0,
            start,
            end: Some(start + 1),
            found: Found::Anything,
            left,
        };
        for key in [b"a", b"b", b"c"] {
            history.record(key, write(0, Left::Exactly(Value::of(key))));
        }
        history.record(b"b", write(b_goes, Left::Nothing));
        let entries =
            keys.bytes().map(|key| (vec![key], Found::Exactly(Value::of(&[key])))).collect();
        let range = (Bound::Unbounded, Bound::Excluded(b"x".to_vec()));
        history.record_scan(Scan {
            client: 1,
            start: 10,
            end: 20,
            range,
            reverse,
            entries,
            exhausted,
        });
        history.check()
    }

    #[test]
    fn a_key_may_be_missed_only_if_it_was_absent_at_some_moment() {
        assert_eq!(verdict("ac", false, true, 15), Ok(()));
        assert_eq!(verdict("cba", true, true, 15), Ok(()));
        assert!(verdict("ac", false, true, 30).is_err());
        assert!(verdict("ca", true, false, 30).is_err());
        assert!(verdict("abc", false, true, 5).is_err());
    }

    #[test]
    fn a_scan_that_stopped_early_answers_only_for_the_keys_it_passed() {
        assert_eq!(verdict("a", false, false, 30), Ok(()));
        assert_eq!(verdict("cb", true, false, 30), Ok(()));
        assert!(verdict("a", false, true, 30).is_err());
    }

    #[test]
    fn keys_come_once_in_order_and_from_the_range() {
        for (keys, fault) in
            [("abbc", "twice"), ("acb", "out of order"), ("abcz", "outside"), ("abcd", "nobody")]
        {
            assert!(verdict(keys, false, true, 30).unwrap_err().contains(fault), "{keys}");
        }
    }
}
