//! Transactions, turned inside out: the library's future pauses where it would run its closure,
//! Python runs the body, and the future goes on with the verdict. So the library still decides
//! every retry.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use farleaf::{AsyncTransaction, Error};
use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{BoxFuture, fork};
use futures_util::FutureExt;
use pyo3::prelude::*;

use crate::arguments::{self, Object};
use crate::call::{Call, Found, Pace};
use crate::failure::Failure;
use crate::link::Link;
use crate::tree::{Tree, call, found_each};

/// What passes between the closure and Python.
#[derive(Default)]
struct Hatch {
    offered: Option<AsyncTransaction>,
    succeeded: Option<bool>,
}

enum Stop {
    /// The body raised an exception, which Python has kept.
    Raised,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct Paused {
    whole: fork::Bound<BoxFuture<Result<(), Failure>>>,
    hatch: Arc<Mutex<Hatch>>,
}

impl Paused {
    fn new(link: Arc<Link>) -> Self {
        let hatch = Arc::<Mutex<Hatch>>::default();
        let shared = hatch.clone();
        let body = move |tx| {
            let hatch = shared.clone();
            hatch.lock().offered = Some(tx);
            // It needs no waker, since whoever gives the verdict polls next.
            poll_fn(move |_| match hatch.lock().succeeded.take() {
                Some(true) => Poll::Ready(Ok(())),
                Some(false) => Poll::Ready(Err(Stop::Raised)),
                None => Poll::Pending,
            })
        };
        let whole = async move {
            match link.client().await?.transact(body).await {
                Ok(()) | Err(Stop::Raised) => Ok(()),
                Err(Stop::Failed(error)) => Err(error.into()),
            }
        };
        Self { whole: fork::Bound::new(Box::pin(whole)), hatch }
    }

    /// A call that goes on to the next run, or to the transaction's end.
    fn resume(mut self, link: &Arc<Link>) -> Call {
        let own_link = link.clone();
        Call::new(link, Pace::Brief, async move {
            let next = poll_fn(|cx| match self.whole.poll_unpin(cx) {
                Poll::Ready(Some(ended)) => Poll::Ready(ended.map(|()| None)),
                Poll::Ready(None) => Poll::Ready(Err(Error::Forked.into())),
                Poll::Pending => match self.hatch.lock().offered.take() {
                    Some(tx) => Poll::Ready(Ok(Some(tx))),
                    None => Poll::Pending,
                },
            });
            Ok(next.await?.map(|tx| Run { open: Some((tx, self)).into(), link: own_link }))
        })
    }
}

/// One run of a transaction's body.
#[pyclass(frozen, module = "farleaf._native")]
pub struct Run {
    /// Only a thread that holds the GIL locks this.
    open: Mutex<Option<(AsyncTransaction, Paused)>>,
    link: Arc<Link>,
}

fn is_over() -> Failure {
    Failure::invalid("a transaction cannot be used after its function has returned")
}

impl Run {
    pub fn first(link: &Arc<Link>) -> Call {
        Paused::new(link.clone()).resume(link)
    }

    fn tx(&self) -> Result<AsyncTransaction, Failure> {
        self.open.lock().as_ref().map(|(tx, _)| tx.clone()).ok_or_else(is_over)
    }
}

#[pymethods]
impl Run {
    fn get(&self, tree: &Tree, key: &Object<'_>) -> PyResult<Call> {
        let (tx, key) = (self.tx()?, arguments::key(key)?);
        Ok(call!(tree, Pace::Brief, |tree| tx.get(tree, key).await?.map(Found)))
    }

    fn get_many(&self, tree: &Tree, keys: &Object<'_>) -> PyResult<Call> {
        let (tx, keys) = (self.tx()?, arguments::keys(keys)?);
        let pace = Pace::of_batch(keys.len());
        Ok(call!(tree, pace, |tree| found_each(tx.get_many(tree, &keys).await?)))
    }

    fn put(
        &self,
        tree: &Tree,
        key: &Object<'_>,
        value: &Object<'_>,
        ttl: Option<&Object<'_>>,
    ) -> PyResult<Call> {
        let (tx, key, value) = (self.tx()?, arguments::key(key)?, arguments::value(value)?);
        let ttl = ttl.map(arguments::ttl).transpose()?;
        Ok(call!(tree, Pace::Local, |tree| match ttl {
            None => tx.put(tree, key, value)?,
            Some(ttl) => tx.put_expiring(tree, key, value, ttl)?,
        }))
    }

    fn delete(&self, tree: &Tree, key: &Object<'_>) -> PyResult<Call> {
        let (tx, key) = (self.tx()?, arguments::key(key)?);
        Ok(call!(tree, Pace::Local, |tree| tx.delete(tree, key)?))
    }

    /// Commits the run, or only its reads unless it `succeeded`. Gives the next run, if one is needed.
    fn end(&self, succeeded: bool) -> PyResult<Call> {
        let open = self.open.lock().take();
        let (_, paused) = open.ok_or_else(is_over)?;
        paused.hatch.lock().succeeded = Some(succeeded);
        Ok(paused.resume(&self.link))
    }

    /// Ends the transaction with nothing written, unless this run has been ended.
    fn abandon(&self) {
        *self.open.lock() = None;
    }
}
