//! What makes the async API safe to cancel.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use farleaf_common::probe::{Mark, Rule, follows, mark};
use farleaf_fabric::BoxFuture;

use crate::cluster::Cluster;
use crate::cluster::op::Cancel;

/// An operation that runs on its caller's task, and moves to the background if it is dropped
/// half-way. So it never leaves a lock held or a block lost.
pub(super) struct Detached<'a, T: 'static> {
    task: Option<BoxFuture<T>>,
    cluster: Cow<'a, Arc<Cluster>>,
    cancel: Cancel,
}

impl<'a, T> Detached<'a, T> {
    pub fn new(cluster: &'a Arc<Cluster>, task: impl Future<Output = T> + Send + 'static) -> Self {
        Self::cancelling(cluster, Cancel::default(), task)
    }

    /// As [`new`](Self::new), and sets `cancel` if it is dropped.
    pub fn cancelling(
        cluster: &'a Arc<Cluster>,
        cancel: Cancel,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Self {
        Self { task: Some(Box::pin(task)), cluster: Cow::Borrowed(cluster), cancel }
    }

    pub fn into_owned(mut self) -> Detached<'static, T> {
        let cluster = Cow::Owned(Arc::clone(&self.cluster));
        Detached { task: self.task.take(), cluster, cancel: std::mem::take(&mut self.cancel) }
    }
}

impl<T> Future for Detached<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out while it runs, so that a task which panics is not sent on to the background.
        let Some(mut task) = self.task.take() else { return Poll::Pending };
        let polled = task.as_mut().poll(cx);
        self.task = polled.is_pending().then_some(task);
        polled
    }
}

impl<T> Drop for Detached<'_, T> {
    fn drop(&mut self) {
        if let Some(task) = self.task.take().filter(|_| follows(Rule::DroppedFutureFinishes)) {
            mark(Mark::FutureDropped);
            self.cancel.set();
            self.cluster.spawn(async move { drop(task.await) });
        }
    }
}
