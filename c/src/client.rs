//! Connecting, and the catalog of trees.

use std::mem::MaybeUninit;

use crate::memory::{Text, need, place};
use crate::options::Options;
use crate::status::{FARLEAF_NOT_FOUND, Failure, Status, guard, release};
use crate::tree::Tree;

const NO_SUCH_TREE: Failure = Failure::plain(FARLEAF_NOT_FOUND, c"there is no such tree");

/// A connection to a cluster. A process needs only one. Threads may share it, and so may a forked
/// child, which connects for itself on first use.
pub struct Client(pub(crate) farleaf::Client);

/// Connects to `farleaf://host:port[,host:port...]` or `memcached://host:port[/cluster]`.
///
/// `options` may be NULL, for the defaults. End the client with farleaf_close.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_connect(
    url: Text,
    options: Option<&Options>,
    client: Option<&mut MaybeUninit<Option<Box<Client>>>>,
) -> Status {
    guard(|| {
        let (client, url) = (place(client, None)?, url.read("URL")?);
        let settings = options.map(|options| options.0.clone()).unwrap_or_default();
        *client = Some(Box::new(Client(settings.connect(url)?)));
        Ok(())
    })
}

/// Leaves the cluster and frees the client. It does nothing for NULL.
///
/// The client's trees, scans and loaders fail from then on, and must still be freed. A process that
/// exits without this call leaks the blocks that it had leased, until `farleaf gc` runs.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_close(client: Option<Box<Client>>) -> Status {
    guard(|| Ok(client.map_or(Ok(()), |client| client.0.close())?))
}

/// Opens a tree, and creates it if there is none of that name. Free it with farleaf_tree_free.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_open_tree(
    client: Option<&Client>,
    name: Text,
    tree: Option<&mut MaybeUninit<Option<Box<Tree>>>>,
) -> Status {
    guard(|| {
        let (tree, client) = (place(tree, None)?, need(client, "client")?);
        *tree = Some(Box::new(Tree(client.0.open_tree(name.read("name")?)?)));
        Ok(())
    })
}

/// As farleaf_open_tree, but returns FARLEAF_NOT_FOUND if there is no such tree.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_find_tree(
    client: Option<&Client>,
    name: Text,
    tree: Option<&mut MaybeUninit<Option<Box<Tree>>>>,
) -> Status {
    guard(|| {
        let (tree, client) = (place(tree, None)?, need(client, "client")?);
        *tree = Some(Box::new(Tree(client.0.find_tree(name.read("name")?)?.ok_or(NO_SUCH_TREE)?)));
        Ok(())
    })
}

/// Removes a tree and its entries from the cluster, or returns FARLEAF_NOT_FOUND.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_drop_tree(client: Option<&Client>, name: Text) -> Status {
    guard(|| {
        let was_there = need(client, "client")?.0.drop_tree(name.read("name")?)?;
        was_there.then_some(()).ok_or(NO_SUCH_TREE)
    })
}

/// Frees the handle, and leaves the tree in the cluster. It does nothing for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farleaf_tree_free(tree: Option<Box<Tree>>) {
    release(tree);
}
