//! Scans as streams.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::OpenTree;
use super::detached::Detached;
use crate::format::keys::KeyRange;
use crate::index::scan::{Cursor, Step};
use crate::{Bytes, Result};

/// A [`Scan`](crate::Scan) as a stream.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let cluster = memory_server::LocalCluster::start(1)?;
/// # let tree = farleaf::AsyncClient::connect(cluster.url()).await?.open_tree("t").await?;
/// use futures_util::TryStreamExt;
///
/// tree.put_many(&[("a", "1"), ("b", "2")]).await?;
/// let keys: Vec<_> = tree.iter().rev().keys().try_collect().await?;
/// assert_eq!(keys, ["b", "a"]);
/// # Ok(())
/// # }
/// ```
#[must_use = "a scan reads nothing until it is polled"]
pub struct AsyncScan {
    state: State,
    backward: bool,
    keys_only: bool,
    limit: usize,
    tree: Arc<OpenTree>,
}

enum State {
    Ready(Box<Cursor>),
    Filling(Detached<'static, Result<Box<Cursor>>>),
    Over,
}

impl AsyncScan {
    pub(super) fn new(tree: Arc<OpenTree>, range: KeyRange) -> Self {
        let state = State::Ready(Box::new(Cursor::new(range)));
        Self { state, backward: false, keys_only: false, limit: usize::MAX, tree }
    }

    /// Goes from the other end.
    pub fn rev(mut self) -> Self {
        self.backward = !self.backward;
        self
    }

    /// See [`Scan::limit`](crate::Scan::limit).
    pub fn limit(mut self, entries: usize) -> Self {
        self.limit = self.limit.min(entries);
        self
    }

    /// See [`Scan::keys`](crate::Scan::keys).
    pub fn keys(mut self) -> AsyncKeys {
        self.keys_only = true;
        AsyncKeys(self)
    }

    fn start_filling(&mut self) {
        if let State::Ready(mut cursor) = std::mem::replace(&mut self.state, State::Over) {
            let index = self.tree.index.clone();
            let fill = async move { cursor.fill(&index).await.map(|()| cursor) };
            self.state = State::Filling(Detached::new(&self.tree.index.cluster, fill).into_owned());
        }
    }
}

impl Stream for AsyncScan {
    type Item = Result<(Bytes, Bytes)>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            match &mut this.state {
                State::Ready(cursor) => {
                    (cursor.limit, cursor.keys_only) = (this.limit, this.keys_only);
                    if cursor.is_backward() != this.backward {
                        cursor.turn(&this.tree.index);
                    }
                    let sorted = cursor.next_sorted().map(|(key, value)| Step::Entry(key, value));
                    match sorted.unwrap_or_else(|| cursor.step(&this.tree.index)) {
                        Step::Entry(key, value) => {
                            this.limit = cursor.limit;
                            return Poll::Ready(Some(Ok((key, value))));
                        }
                        Step::Fill => this.start_filling(),
                        Step::End => this.state = State::Over,
                    }
                }
                State::Filling(filling) => match ready!(Pin::new(filling).poll(cx)) {
                    Ok(cursor) => this.state = State::Ready(cursor),
                    Err(error) => {
                        this.state = State::Over;
                        return Poll::Ready(Some(Err(error)));
                    }
                },
                State::Over => return Poll::Ready(None),
            }
        }
    }
}

/// The keys of an [`AsyncScan`].
#[must_use = "a scan reads nothing until it is polled"]
pub struct AsyncKeys(AsyncScan);

impl AsyncKeys {
    /// Goes from the other end.
    pub fn rev(self) -> Self {
        Self(self.0.rev())
    }
}

impl Stream for AsyncKeys {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Pin::new(&mut self.0).poll_next(cx).map_ok(|(key, _)| key)
    }
}
