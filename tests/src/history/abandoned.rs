//! A put that is dropped, or whose outcome is unknown, takes effect before any later write or never.

use super::{Found, Left, Operation, Value};

/// A put whose caller has stopped waiting for it.
#[derive(Debug, Hash)]
pub struct Abandoned {
    /// Its key.
    pub key: Vec<u8>,
    /// Its value.
    pub value: Value,
    /// A time after its caller stopped waiting.
    pub since: u64,
}

impl Abandoned {
    /// Checks that its value is not seen once a later write of its key has been acknowledged.
    pub(super) fn check(&self, operations: &[Operation]) -> Result<(), String> {
        let writers = operations.iter().filter(|write| write.left == Left::Exactly(self.value));
        let later =
            operations.iter().filter(|it| it.start > self.since && it.left != Left::Unchanged);
        let (1, Some(overwritten)) = (writers.count(), later.filter_map(|it| it.end).min()) else {
            return Ok(());
        };
        let saw_it = |it: &&Operation| {
            it.start > overwritten && it.end.is_some() && it.found == Found::Exactly(self.value)
        };
        operations.iter().find(saw_it).map_or(Ok(()), |reader| {
            Err(format!(
                "{self:?} outlasted a later write that ended at {overwritten}, and was seen by {reader:?}"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_write_that_begins_after_the_put_was_abandoned_must_win() {
        let operation = |start, end, found, left| Operation { client: 0, start, end, found, left };
        let history = [
            operation(0, None, Found::Anything, Left::Exactly(Value(1))),
            operation(4, Some(5), Found::Anything, Left::Exactly(Value(2))),
            operation(6, Some(7), Found::Exactly(Value(1)), Left::Unchanged),
        ];
        let abandoned = |since| Abandoned { key: Vec::new(), value: Value(1), since };
        assert!(abandoned(3).check(&history).is_err());
        assert_eq!(abandoned(5).check(&history), Ok(()));
    }
}
