//! Control messages are written by borsh: little-endian, with 32-bit counts, and a byte for each
//! variant. So the order of fields and of variants is part of the protocol.
//!
//! These are the values that need more than its derive. Every text must go through [`put_text`] and
//! [`take_text`].

use std::io::{ErrorKind, Read, Result, Write};

use borsh::{BorshDeserialize, BorshSerialize};

use super::FabricKind;
use super::peer::Words;
use super::wire::MAX_TEXT_BYTES;
use crate::block::Tag;

/// A field that holds text.
pub(super) trait Texts: BorshSerialize + BorshDeserialize + Clone {
    fn texts(&mut self) -> &mut [String];
}

impl Texts for String {
    fn texts(&mut self) -> &mut [String] {
        std::slice::from_mut(self)
    }
}

impl Texts for Option<String> {
    fn texts(&mut self) -> &mut [String] {
        self.as_mut_slice()
    }
}

impl Texts for Vec<String> {
    fn texts(&mut self) -> &mut [String] {
        self
    }
}

fn valid<T>(value: Option<T>) -> Result<T> {
    value.ok_or(ErrorKind::InvalidData.into())
}

/// Text ends up in logs and on terminals, so it carries no control characters.
pub(super) fn put_text(field: &impl Texts, out: &mut impl Write) -> Result<()> {
    let mut field = field.clone();
    for text in field.texts() {
        *text = text.replace(char::is_control, " ");
        while text.len() > MAX_TEXT_BYTES {
            text.pop();
        }
    }
    field.serialize(out)
}

pub(super) fn take_text<T: Texts>(input: &mut impl Read) -> Result<T> {
    let mut field = T::deserialize_reader(input)?;
    let is_harmless =
        |text: &String| text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control);
    valid(field.texts().iter().all(is_harmless).then_some(field))
}

impl BorshDeserialize for Words {
    fn deserialize_reader<R: Read>(input: &mut R) -> Result<Self> {
        let bytes = Vec::deserialize_reader(input)?;
        valid(bytes.len().is_multiple_of(8).then_some(Self(bytes)))
    }
}

impl BorshDeserialize for Tag {
    fn deserialize_reader<R: Read>(input: &mut R) -> Result<Self> {
        let bits = u32::deserialize_reader(input)?;
        valid(Some(Self::from_bits(bits.into())).filter(|tag| tag.to_bits() == bits))
    }
}

/// Its numbers start at 1 in a message, and at 0 in the public type.
impl BorshSerialize for FabricKind {
    fn serialize<W: Write>(&self, out: &mut W) -> Result<()> {
        (*self as u8 + 1).serialize(out)
    }
}

impl BorshDeserialize for FabricKind {
    fn deserialize_reader<R: Read>(input: &mut R) -> Result<Self> {
        let (number, kinds) =
            (u8::deserialize_reader(input)?, [Self::Rdma, Self::Shm, Self::Tcp, Self::Sim]);
        valid(kinds.into_iter().find(|&kind| kind as u8 + 1 == number))
    }
}
