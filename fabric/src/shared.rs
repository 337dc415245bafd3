//! A future that several threads await, and that any one of them may drop or neglect.
//!
//! The `Shared` of `futures` loses a wake-up that comes while one clone is being polled: the others
//! wake, find it busy and sleep again, and only the first clone's next poll would end that. Here
//! the clone that was busy wakes those that it turned away.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::{FutureExt, future};

use crate::sync::Mutex;

/// While a clone is being polled, the others that have been turned away.
type Queue = Mutex<Option<Vec<Waker>>>;

/// Each clone gives the future's output, and whichever is polled drives it.
#[must_use]
pub struct Shared<F: Future>(future::Shared<F>, Arc<Queue>);

/// Leads to a [`Shared`] for as long as that has a clone.
pub struct WeakShared<F: Future>(future::WeakShared<F>, Arc<Queue>);

impl<F: Future<Output: Clone>> Shared<F> {
    /// Shares `future`.
    #[expect(clippy::disallowed_methods)]
    pub fn new(future: F) -> Self {
        Self(future.shared(), Arc::default())
    }

    /// The output, if the future has completed.
    pub fn peek(&self) -> Option<&F::Output> {
        self.0.peek()
    }

    /// A handle that does not keep the future, unless this clone has already given its output.
    pub fn downgrade(&self) -> Option<WeakShared<F>> {
        Some(WeakShared(self.0.downgrade()?, self.1.clone()))
    }
}

impl<F: Future> WeakShared<F> {
    /// Another clone, if there still is one.
    pub fn upgrade(&self) -> Option<Shared<F>> {
        Some(Shared(self.0.upgrade()?, self.1.clone()))
    }
}

impl<F: Future> Clone for Shared<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

/// Ends a clone's poll, even one that panics.
struct Turn<'a>(&'a Queue);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let turned_away = self.0.lock().take();
        turned_away.into_iter().flatten().for_each(Waker::wake);
    }
}

impl<F: Future<Output: Clone>> Future for Shared<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Self(future, queue) = self.get_mut();
        if future.peek().is_some() {
            return future.poll_unpin(cx);
        }
        match &mut *queue.lock() {
            Some(turned_away) => {
                turned_away.push(cx.waker().clone());
                return Poll::Pending;
            }
            idle => *idle = Some(Vec::new()),
        }
        let _turn = Turn(queue);
        future.poll_unpin(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::mpsc;
    use std::task::Wake;

    use super::*;

    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    #[test]
    fn a_clone_that_finds_another_busy_is_woken_though_that_one_is_never_polled_again() {
        let ((gate, passes), mut polls) = (mpsc::sync_channel(0), 0);
        let mut busy = Shared::new(poll_fn(move |cx| {
            polls += 1;
            if polls > 1 {
                return Poll::Ready(polls);
            }
            cx.waker().wake_by_ref();
            (0..2).for_each(|_| gate.send(()).unwrap());
            Poll::Pending
        }));
        let (mut other, is_woken) = (busy.clone(), Arc::new(Flag(false.into())));
        let waker = Waker::from(is_woken.clone());
        std::thread::scope(|scope| {
            scope.spawn(|| (&mut busy).now_or_never());
            passes.recv().unwrap();
            let polled = other.poll_unpin(&mut Context::from_waker(&waker));
            passes.recv().unwrap();
            assert!(polled.is_pending());
        });
        assert!(is_woken.0.load(SeqCst));
        assert_eq!(other.now_or_never(), Some(2));
    }
}
