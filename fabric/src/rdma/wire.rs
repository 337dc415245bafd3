//! What the two sides tell each other, over the control connection, to join queue pairs.
//!
//! The server sends an [`Advert`], the client an [`Offer`], and the server an [`Answer`]. Numbers
//! are little-endian, and a list begins with a one-byte count. Decoding refuses anything that a
//! NIC could not have said.

use std::net::Ipv6Addr;

use super::choose::{MAX_ENDPOINTS, MAX_QUEUE_PAIRS};
use super::device::{Endpoint, Gid, MAX_SERVICE_LEVEL, Protocol, Traffic};

/// Queue pair numbers and packet sequence numbers have 24 bits.
pub const NUMBER_MASK: u32 = (1 << 24) - 1;

/// Where a server can be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advert {
    /// How many READs and atomics one of its queue pairs can serve at once.
    pub reads_served: u32,
    /// Its endpoints, best first.
    pub endpoints: Vec<Endpoint>,
    /// How both sides mark their packets. The default is not sent, since release 0.1.0 refuses it.
    pub traffic: Traffic,
}

/// A client's queue pairs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Whether this client has seen the on-chip lock table fail the self-test.
    pub distrusts_chip: bool,
    /// How many READs and atomics each queue pair will keep outstanding.
    pub read_depth: u8,
    /// The queue pairs.
    pub calls: Vec<Call>,
}

/// One queue pair of an [`Offer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// The client's end.
    pub from: Endpoint,
    /// The server's end, from its advert.
    pub to: Endpoint,
    /// The client's queue pair.
    pub pair: PairId,
}

/// A server's queue pairs, and the keys to its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The pool.
    pub pool: Window,
    /// The lock table.
    pub locks: Window,
    /// Whether the lock table is in the NIC.
    pub locks_on_chip: bool,
    /// One for each call of the offer, in order.
    pub pairs: Vec<PairId>,
}

/// What one end of a connection must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PairId {
    /// The queue pair's number.
    pub number: u32,
    /// The sequence number of its first packet. It is random, so that what a fenced client still
    /// sends means nothing to a later queue pair with the same number.
    pub first_packet: u32,
}

/// A run of registered memory, as a peer addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The address of its first byte: zero for on-chip memory.
    pub address: u64,
    /// Its size in bytes.
    pub len: u64,
    /// The remote key.
    pub key: u32,
}

/// A value that crosses the control connection.
pub trait Wire: Sized {
    /// Appends the value to `out`.
    fn put(&self, out: &mut Vec<u8>);

    /// Takes the value from the front of `bytes`.
    fn take(bytes: &mut &[u8]) -> Option<Self>;

    /// The value as a whole message.
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.put(&mut out);
        out
    }

    /// The value, if `bytes` is that and no more.
    fn decode(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes).filter(|_| bytes.is_empty())
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let (first, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self::from_le_bytes(*first))
            }
        }
    )*};
}

/// A type with a few values goes as the place of its value in this list.
macro_rules! one_of {
    ($type:ty, $all:expr) => {
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.push($all.iter().take_while(|value| *value != self).count() as u8);
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                $all.get(usize::from(u8::take(bytes)?)).copied()
            }
        }
    };
}

macro_rules! fields {
    ($type:ident { $($field:ident),* } $(if $valid:expr)?) => {
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(bytes)?),* })$(.filter($valid))?
            }
        }
    };
}

numbers!(u8, u16, u32, u64, u128);
one_of!(bool, [false, true]);
one_of!(Protocol, [Protocol::InfiniBand, Protocol::RoceV1, Protocol::RoceV2]);
fields!(Gid { index, protocol, address });
fields!(Endpoint { port, gid, lid, needs_grh, mtu_bytes }
    if |end| [256, 512, 1024, 2048, 4096].contains(&end.mtu_bytes));
fields!(PairId { number, first_packet } if |id| id.number | id.first_packet <= NUMBER_MASK);
fields!(Window { address, len, key }
    if |w| (w.address | w.len).is_multiple_of(8) && w.address.checked_add(w.len).is_some());
fields!(Call { from, to, pair });
fields!(Traffic { class, service_level, partition } if |it| it.service_level <= MAX_SERVICE_LEVEL);
fields!(Offer { distrusts_chip, read_depth, calls } if |offer| offer.read_depth > 0);
fields!(Answer { pool, locks, locks_on_chip, pairs });

impl Wire for Advert {
    fn put(&self, out: &mut Vec<u8>) {
        self.reads_served.put(out);
        self.endpoints.put(out);
        if self.traffic != Traffic::default() {
            self.traffic.put(out);
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (reads_served, endpoints) = (u32::take(bytes)?, Vec::take(bytes)?);
        let traffic = if bytes.is_empty() { Traffic::default() } else { Wire::take(bytes)? };
        (endpoints.len() <= MAX_ENDPOINTS).then_some(Self { reads_served, endpoints, traffic })
    }
}

impl Wire for Ipv6Addr {
    fn put(&self, out: &mut Vec<u8>) {
        self.to_bits().put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        u128::take(bytes).map(Self::from_bits)
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(self.len() as u8);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let count = u8::take(bytes).filter(|n| (1..=MAX_QUEUE_PAIRS).contains(&(*n).into()))?;
        (0..count).map(|_| T::take(bytes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::*;

    const GID: Gid = Gid { index: 3, protocol: Protocol::RoceV2, address: Ipv6Addr::LOCALHOST };
    const END: Endpoint = Endpoint { port: 1, gid: GID, lid: 9, needs_grh: true, mtu_bytes: 1024 };
    const PAIR: PairId = PairId { number: 17, first_packet: NUMBER_MASK };
    const WINDOW: Window = Window { address: 4096, len: 1 << 30, key: 77 };

    fn advert(endpoints: usize) -> Advert {
        Advert { reads_served: 16, endpoints: vec![END; endpoints], traffic: Traffic::default() }
    }

    #[test]
    fn an_advert_is_as_it_was_released_unless_traffic_is_marked() {
        let released = [&[16, 0, 0, 0, 1][..], &END.encode()].concat();
        assert_eq!(advert(1).encode(), released);
        let traffic = Traffic { class: 106, service_level: 3, partition: 0x8001 };
        let marked = Advert { traffic, ..advert(1) };
        assert_eq!(marked.encode(), [released, vec![106, 3, 1, 0x80]].concat());
        assert_eq!(Advert::decode(&marked.encode()), Some(marked));
    }

    fn survives_only_whole<T: Wire + PartialEq + Debug>(value: T) {
        let mut bytes = value.encode();
        assert_eq!(T::decode(&bytes), Some(value));
        assert!((0..bytes.len()).all(|len| T::decode(&bytes[..len]).is_none()));
        bytes.push(0);
        assert_eq!(T::decode(&bytes), None);
    }

    #[test]
    fn a_message_decodes_only_when_whole() {
        survives_only_whole(advert(MAX_ENDPOINTS));
        let calls = vec![Call { from: END, to: END, pair: PAIR }; MAX_QUEUE_PAIRS];
        survives_only_whole(Offer { distrusts_chip: true, read_depth: 16, calls });
        let pairs = vec![PAIR; 2];
        survives_only_whole(Answer { pool: WINDOW, locks: WINDOW, locks_on_chip: false, pairs });
    }

    #[test]
    fn what_no_nic_could_say_is_refused() {
        fn refused<T: Wire>(value: T) -> bool {
            T::decode(&value.encode()).is_none()
        }
        assert!(refused(Endpoint { mtu_bytes: 1500, ..END }));
        assert!(refused(PairId { number: 1 << 24, ..PAIR }));
        assert!(refused(Window { address: u64::MAX - 7, ..WINDOW }));
        assert!(refused(Window { address: 4, ..WINDOW }));
        assert!(refused(advert(0)) && refused(advert(MAX_ENDPOINTS + 1)));
        assert!(refused(Traffic { service_level: 16, ..Traffic::default() }));
        assert!(refused(vec![PAIR; MAX_QUEUE_PAIRS + 1]));
    }
}
