//! Buffers for the images of nodes and records, recycled by each thread so that the hot paths never allocate.

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};

use farleaf_common::block::MAX_NODE_BYTES;

/// The largest node, and some slack so that a fixed-length copy may start anywhere in it.
pub(crate) const PAGE_BYTES: usize = MAX_NODE_BYTES + 320;
const MAX_SPARE_PAGES: usize = 128;
/// Enough for the largest record.
const MAX_SPARE_BYTES: usize = 2 << 20;

#[repr(align(64))]
struct Buffer([u8; PAGE_BYTES]);

thread_local! {
    /// The page that was last given up. A put needs just one, and this is quicker than the list.
    static LAST: Cell<Option<Box<Buffer>>> = const { Cell::new(None) };
    #[allow(clippy::vec_box, reason = "the boxes are what is recycled")]
    static SPARE: RefCell<Vec<Box<Buffer>>> = const { RefCell::new(Vec::new()) };
    /// Vectors that have been sent, and the sum of their capacities.
    static SENT: RefCell<(Vec<Vec<u8>>, usize)> = const { RefCell::new((Vec::new(), 0)) };
}

#[cfg(feature = "sim")]
pub(crate) fn forget_all() {
    drop((LAST.take(), SPARE.take(), SENT.take()));
}

/// Bytes that are being sent. Their memory then serves a later [`used_vec`].
pub(crate) struct Sending(pub Vec<u8>);

impl Drop for Sending {
    fn drop(&mut self) {
        let _ = SENT.try_with(|sent| {
            let (vecs, bytes) = &mut *sent.borrow_mut();
            if vecs.len() < MAX_SPARE_PAGES && *bytes + self.0.capacity() <= MAX_SPARE_BYTES {
                *bytes += self.0.capacity();
                vecs.push(std::mem::take(&mut self.0));
            }
        });
    }
}

/// A vector that holds whatever it last held.
pub(crate) fn used_vec() -> Vec<u8> {
    let take = |sent: &RefCell<(Vec<Vec<u8>>, usize)>| {
        let (vecs, bytes) = &mut *sent.borrow_mut();
        vecs.pop().inspect(|vec| *bytes -= vec.capacity())
    };
    SENT.try_with(take).ok().flatten().unwrap_or_default()
}

/// Room for one node. It starts out holding whatever it last held.
pub(crate) struct Page(Option<Box<Buffer>>);

impl Page {
    #[inline(always)]
    pub fn new() -> Self {
        Self(Some(LAST.try_with(Cell::take).ok().flatten().unwrap_or_else(spare_or_new)))
    }
}

#[inline(never)]
fn spare_or_new() -> Box<Buffer> {
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
    spare.unwrap_or_else(|| Box::new(Buffer([0; PAGE_BYTES])))
}

impl Clone for Page {
    fn clone(&self) -> Self {
        let mut page = Self::new();
        page.copy_from_slice(&**self);
        page
    }
}

impl Deref for Page {
    type Target = [u8; PAGE_BYTES];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0.as_ref().expect("only drop takes the buffer").0
    }
}

impl DerefMut for Page {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0.as_mut().expect("only drop takes the buffer").0
    }
}

impl Drop for Page {
    #[inline(always)]
    fn drop(&mut self) {
        if let Ok(Some(earlier)) = LAST.try_with(|last| last.replace(self.0.take())) {
            recycle(earlier);
        }
    }
}

#[inline(never)]
fn recycle(buffer: Box<Buffer>) {
    // A thread that is exiting has no list left, and just frees the buffer.
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < MAX_SPARE_PAGES {
            spare.push(buffer);
        }
    });
}
