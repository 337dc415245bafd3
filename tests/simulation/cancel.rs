//! Drops futures part-way.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use farleaf_fabric::sim::Sim;
use fastrand::Rng;

/// When to drop a future.
#[derive(Clone, Copy, Debug)]
pub struct Cancel {
    /// After it has returned `Pending` this many times...
    pub awaits: u32,
    /// ...and has then been left unpolled for this long, so that what it awaits may have happened.
    pub neglect: Duration,
}

impl Cancel {
    pub fn draw(rng: &mut Rng) -> Self {
        let most_awaits = 2 << rng.u32(..5);
        let awaits = rng.u32(1..=most_awaits);
        let neglect = Duration::from_nanos(if rng.bool() { 0 } else { 500 << rng.u32(..6) });
        Self { awaits, neglect }
    }

    /// What `future` gave, unless it was dropped first.
    pub async fn run<T>(mut self, sim: &Sim, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        let output = poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Pending if self.awaits > 1 => {
                self.awaits -= 1;
                Poll::Pending
            }
            Poll::Pending => Poll::Ready(None),
            Poll::Ready(output) => Poll::Ready(Some(output)),
        })
        .await;
        if output.is_none() && !self.neglect.is_zero() {
            sim.sleep(self.neglect).await;
        }
        output
    }
}
