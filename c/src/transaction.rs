//! Transactions.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::Duration;

use crate::client::Client;
use crate::memory::{Owned, Slice, need};
use crate::status::{FARLEAF_OK, Failure, Status, guard};
use crate::tree::{Tree, give};

/// The reads and writes of one call of a transaction's body. It lasts until that returns, and is
/// for one thread at a time. It may use any trees of its client, and a get sees its own writes.
pub struct Transaction<'run>(pub(crate) &'run mut farleaf::Transaction);

/// A transaction's body. It must return: no C++ exception or longjmp may leave it.
pub type Body = Option<extern "C" fn(tx: &mut Transaction, context: *mut c_void) -> Status>;

/// Calls `body`, and makes all its reads and writes take effect at one instant.
///
/// If another write gets in between, `body` is called again, so it should have no other effects. If
/// it returns anything but FARLEAF_OK nothing is written, and that is returned once the values that
/// it read are known to have held together. Codes of your own should be negative, or 1000 or more.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_transact(
    client: Option<&Client>,
    body: Body,
    context: *mut c_void,
) -> Status {
    guard(|| {
        let (client, body) = (need(client, "client")?, need(body, "body")?);
        client.0.transact(|tx| match body(&mut Transaction(tx), context) {
            FARLEAF_OK => Ok(()),
            status => Err(Failure::returned(status)),
        })
    })
}

/// As farleaf_get. The transaction commits only if the key has not changed by then.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_transaction_get(
    tx: Option<&mut Transaction>,
    tree: Option<&Tree>,
    key: Slice,
    value: Option<&mut MaybeUninit<Owned>>,
) -> Status {
    give(value, || Ok(need(tx, "transaction")?.0.get(&need(tree, "tree")?.0, key.key()?)?))
}

/// Sets a key's value when the transaction commits.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_transaction_put(
    tx: Option<&mut Transaction>,
    tree: Option<&Tree>,
    key: Slice,
    value: Slice,
) -> Status {
    guard(|| {
        let (tx, tree) = (need(tx, "transaction")?, need(tree, "tree")?);
        Ok(tx.0.put(&tree.0, key.key()?, value.value()?)?)
    })
}

/// As farleaf_transaction_put, for a value that expires `ttl_ms` after this call.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_transaction_put_expiring(
    tx: Option<&mut Transaction>,
    tree: Option<&Tree>,
    key: Slice,
    value: Slice,
    ttl_ms: u64,
) -> Status {
    guard(|| {
        let (tx, tree) = (need(tx, "transaction")?, need(tree, "tree")?);
        Ok(tx.0.put_expiring(&tree.0, key.key()?, value.value()?, Duration::from_millis(ttl_ms))?)
    })
}

/// Deletes a key, if it is there, when the transaction commits.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_transaction_delete(
    tx: Option<&mut Transaction>,
    tree: Option<&Tree>,
    key: Slice,
) -> Status {
    guard(|| Ok(need(tx, "transaction")?.0.delete(&need(tree, "tree")?.0, key.key()?)?))
}
