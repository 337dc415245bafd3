//! Requests that queue behind one another, and then go together.

use std::collections::BTreeMap;
use std::sync::Arc;

use farleaf_fabric::sync::Mutex;
use farleaf_fabric::{BoxFuture, Shared, WeakShared};

type Trip<A> = BoxFuture<Arc<[A]>>;

/// For each lane `K`, requests `Q` gather while the lane's last convoy is under way. Each gets an
/// answer `A`.
pub(super) struct Convoys<K, Q, A>(Arc<Mutex<BTreeMap<K, Lane<Q, A>>>>);

struct Lane<Q, A> {
    /// The requests of the `latest` convoy, until it sets out.
    waiting: Option<Vec<Q>>,
    latest: WeakShared<Trip<A>>,
}

impl<K, Q, A> Default for Convoys<K, Q, A> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K, Q, A> Convoys<K, Q, A>
where
    K: Ord + Clone + Send + 'static,
    Q: Send + 'static,
    A: Clone + Send + Sync + 'static,
{
    /// Answers `request`. If it is the first of its convoy, `run` answers them all, in order.
    /// This must be run to its end.
    pub async fn ride<F>(
        &self,
        lane: K,
        request: Q,
        run: impl FnOnce(Vec<Q>) -> F + Send + 'static,
    ) -> A
    where
        F: Future<Output = Vec<A>> + Send + 'static,
    {
        let (trip, seat) = self.board(lane, request, run);
        trip.await[seat].clone()
    }

    fn board<F>(
        &self,
        key: K,
        request: Q,
        run: impl FnOnce(Vec<Q>) -> F + Send + 'static,
    ) -> (Shared<Trip<A>>, usize)
    where
        F: Future<Output = Vec<A>> + Send + 'static,
    {
        let mut lanes = self.0.lock();
        let known = lanes.get_mut(&key).and_then(|lane| Some((lane.latest.upgrade()?, lane)));
        let ahead = match known {
            Some((trip, Lane { waiting: Some(waiting), .. })) => {
                waiting.push(request);
                return (trip, waiting.len() - 1);
            }
            known => known.map(|(trip, _)| trip),
        };
        let (all, own) = (self.0.clone(), key.clone());
        let trip: Trip<A> = Box::pin(async move {
            if let Some(ahead) = ahead {
                ahead.await;
            }
            let requests = all.lock().get_mut(&own).and_then(|lane| lane.waiting.take());
            let answers = run(requests.unwrap_or_default()).await;
            let mut lanes = all.lock();
            if lanes.get(&own).is_some_and(|lane| lane.waiting.is_none()) {
                lanes.remove(&own);
            }
            answers.into()
        });
        let trip = Shared::new(trip);
        let lane = trip.downgrade().map(|latest| Lane { waiting: Some(vec![request]), latest });
        lanes.extend(lane.map(|lane| (key, lane)));
        (trip, 0)
    }
}
