//! How each value in a control message is written: little-endian, with counted lists.

use super::wire::{MAX_TEXT_BYTES, Malformed};
use super::{
    FabricKind, Grant, MAX_BLOCKS_PER_MESSAGE, Notice, Order, Reply, Request, ServerInfo,
    SessionState,
};
use crate::block::{Lent, Returned, Tag};
use crate::ids::{Incarnation, NodeId, PoolId, SessionId};

pub(super) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(input: &mut &[u8]) -> Result<Self, Malformed>;
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        impl Field for $int {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
                let (bytes, rest) = input.split_first_chunk().ok_or(Malformed("it is cut short"))?;
                *input = rest;
                Ok(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}

/// A struct is its fields, in the order given. One that follows a semicolon is not sent.
macro_rules! record {
    ($name:ident { $($field:tt),* $(; $unsent:ident)? }) => {
        impl Field for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
                Ok(Self { $($field: Field::take(input)?),* $(, $unsent: None)? })
            }
        }
    };
}

/// An enum is a byte that names the variant, and then that variant's fields.
macro_rules! choice {
    ($name:ident { $($code:literal => $variant:ident { $($field:tt: $local:ident),* },)* }) => {
        impl Field for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant { $($field: $local),* } => {
                        out.push($code);
                        $($local.put(out);)*
                    })*
                }
            }

            fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
                match u8::take(input)? {
                    $($code => Ok(Self::$variant { $($field: Field::take(input)?),* }),)*
                    _ => Err(Malformed(concat!("it has an unknown ", stringify!($name)))),
                }
            }
        }
    };
}

pub(super) use {choice, record};

integers!(u8, u16, u32, u64);

impl Field for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let byte = u8::take(input)?;
        if byte > 1 { Err(Malformed("a flag is neither 0 nor 1")) } else { Ok(byte == 1) }
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        bool::take(input)?.then(|| T::take(input)).transpose()
    }
}

impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let count = u32::take(input)? as usize;
        if count > MAX_BLOCKS_PER_MESSAGE {
            return Err(Malformed("a list is too long"));
        }
        (0..count).map(|_| T::take(input)).collect()
    }
}

/// Text ends up in logs and on terminals, so it carries no control characters.
impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        let mut text = self.replace(char::is_control, " ");
        while text.len() > MAX_TEXT_BYTES {
            text.pop();
        }
        text.into_bytes().put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let text = String::from_utf8(Field::take(input)?).ok();
        text.filter(|text| text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control))
            .ok_or(Malformed("a text is too long or is not printable"))
    }
}

impl Field for Tag {
    fn put(&self, out: &mut Vec<u8>) {
        self.to_bits().put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let bits = u32::take(input)?;
        let tag = Self::from_bits(bits.into());
        if tag.to_bits() == bits { Ok(tag) } else { Err(Malformed("a tag is too wide")) }
    }
}

record!(NodeId { 0 });
record!(PoolId { 0 });
record!(SessionId { 0 });
record!(Incarnation { 0 });
record!(Lent { offset, incarnation });
record!(Returned { offset, tag });
record!(Order { size, count });
record!(Notice { sessions, free_bytes, recall, leave, season });
record!(Grant { session, lock_count, log_offset, log_slots, roots_offset });
record!(ServerInfo {
    node,
    cluster,
    pool,
    address,
    fabrics,
    pages,
    locks_on_chip,
    pool_bytes,
    used_bytes,
    free_bytes,
    sessions;
    group
});

choice!(FabricKind {
    1 => Rdma {},
    2 => Shm {},
    3 => Tcp {},
    4 => Sim {},
});

choice!(Request {
    1 => Allocate { size: size, count: count },
    2 => Free { 0: blocks },
    3 => Inquire { 0: session },
    4 => BeginSweep {},
    5 => Keep { 0: offsets },
    6 => FinishSweep {},
    7 => AbortSweep {},
    8 => AllocateMany { 0: orders },
    9 => Recall {},
    10 => CheckRecall { recall: recall, give_up: give_up },
    11 => AnswerRecall {},
    12 => Followers {},
    13 => ClaimRoot { index: index, value: value },
    14 => Renew {},
    15 => Surrender {},
    16 => SwitchOver {},
    17 => Chore { 0: chore },
});

choice!(Reply {
    1 => Done {},
    2 => Blocks { blocks: blocks, free_bytes: free_bytes },
    3 => Session { 0: state },
    4 => Swept { blocks: blocks, bytes: bytes },
    5 => Refused { 0: why },
    6 => Lots { lots: lots, free_bytes: free_bytes },
    7 => Recalling { recall: recall, awaited: awaited },
    8 => Followers { addresses: addresses, whole: whole, notes_offset: notes_offset, copies_short: copies_short },
    9 => Root { 0: value },
    10 => Promised { nanos: nanos },
    11 => Found { 0: finding },
});

choice!(SessionState {
    1 => Unfinished { pid: pid },
    2 => Finished {},
});
