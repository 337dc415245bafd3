//! Bulk loads.

use std::mem::MaybeUninit;

use farleaf::{BulkLoader, TreeOptions};

use crate::client::Client;
use crate::memory::{Slice, Text, need, optional, place};
use crate::status::{Failure, Outcome, Status, guard, release};
use crate::tree::Tree;

/// Builds a tree with full leaves from entries in ascending order of key, for one thread at a time.
pub struct Loader(Option<BulkLoader>);

fn unfinished<T>(loader: Option<T>) -> Outcome<T> {
    loader.ok_or_else(|| Failure::invalid("the bulk load has ended"))
}

/// Begins a bulk load, which nobody sees until it is finished. Free it with farleaf_loader_free.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_loader_new(
    client: Option<&Client>,
    name: Text,
    loader: Option<&mut MaybeUninit<Option<Box<Loader>>>>,
) -> Status {
    guard(|| {
        let (loader, client) = (place(loader, None)?, need(client, "client")?);
        let begun = client.0.bulk_loader(name.read("name")?, TreeOptions::new())?;
        *loader = Some(Box::new(Loader(Some(begun))));
        Ok(())
    })
}

/// Adds an entry. After one that is out of order or too long, the load may go on.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_loader_push(
    loader: Option<&mut Loader>,
    key: Slice,
    value: Slice,
) -> Status {
    guard(|| Ok(unfinished(need(loader, "loader")?.0.as_mut())?.push(key.key()?, value.value()?)?))
}

/// Makes the tree visible, and opens it unless `tree` is NULL.
///
/// A tree of that name gives FARLEAF_TREE_EXISTS, unless `replace` has it dropped in the same step.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_loader_finish(
    loader: Option<&mut Loader>,
    replace: bool,
    tree: Option<&mut MaybeUninit<Option<Box<Tree>>>>,
) -> Status {
    let finish = || {
        let loader = unfinished(need(loader, "loader")?.0.take())?;
        Ok(Some(Box::new(Tree(if replace { loader.replace() } else { loader.finish() }?))))
    };
    guard(|| optional(tree, finish))
}

/// Frees a loader, and what it has built unless it was finished. It does nothing for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_loader_free(loader: Option<Box<Loader>>) {
    release(loader);
}
