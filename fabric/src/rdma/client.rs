//! A client's side of joining queue pairs with a server.

use std::sync::Arc;
use std::time::Duration;

use farleaf_common::control::{Grant, ServerInfo};
use farleaf_common::ids::PoolId;

use super::choose::{self, ControlPath, Route, Selection};
use super::device::Device;
use super::lane::{Lanes, StagedPair};
use super::problem::Problem;
use super::queue::{CasOrder, Target};
use super::selftest::{self, Fault};
use super::verbs::{self, Context, Side, Terms};
use super::wire::{Advert, Answer, Call, Offer, PairId, Window, Wire};
use crate::fork::PerProcess;
use crate::net::NetOptions;
use crate::sync::{Mutex, MutexGuard};
use crate::{Fabric, VerbOrder};

/// The pools whose on-chip lock table failed this process's latest self-test of it.
fn distrusted() -> MutexGuard<'static, Vec<PoolId>> {
    static DISTRUSTED: PerProcess<Mutex<Vec<PoolId>>> = PerProcess::new();
    DISTRUSTED.get_or_init(Mutex::default).lock()
}

/// Queue pairs that wait for a server's answer. Its methods block.
pub struct Dialing {
    device: String,
    pub(super) pairs: Vec<(StagedPair, Route)>,
    pub(super) terms: Terms,
    ordering: VerbOrder,
    timeout: Duration,
}

impl Dialing {
    /// Chooses how to reach the server that sent `advert`, and gives the offer to send it.
    pub fn start(
        server: &ServerInfo,
        advert: &[u8],
        control: ControlPath,
        options: &NetOptions,
    ) -> Result<(Self, Vec<u8>), Problem> {
        let advert = Advert::decode(advert).ok_or_else(garbled)?;
        let (contexts, devices) = verbs::open_all()?;
        let NetOptions { device, port, gid_index, .. } = options.clone();
        let selection = Selection { device, port, gid_index };
        let (device, routes) =
            choose::for_client(&devices, &selection, &advert.endpoints, control)?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = choose::queue_pair_count(options.connections, cores, routes.len());
        let ordering = choose::verb_order(options.ordering, device, &routes);
        let routes = routes.into_iter().cycle().take(count);
        let context = context_of(&contexts, device);
        let dialing = Self::new(context, device, routes, &advert, ordering, options.timeout)?;
        let offer = dialing.offer(distrusted().contains(&server.pool)).encode();
        Ok((dialing, offer))
    }

    pub(super) fn new(
        context: &Arc<Context>,
        device: &Device,
        routes: impl Iterator<Item = Route>,
        advert: &Advert,
        ordering: VerbOrder,
        timeout: Duration,
    ) -> Result<Self, Problem> {
        let pairs =
            routes.map(|route| Ok((StagedPair::new(context, device.max_send_depth)?, route)));
        Ok(Self {
            device: device.name.clone(),
            pairs: pairs.collect::<Result<_, Problem>>()?,
            terms: Terms {
                read_depth: choose::read_depth(device.max_reads_sent, advert.reads_served),
                traffic: advert.traffic,
            },
            ordering,
            timeout,
        })
    }

    pub(super) fn offer(&self, distrusts_chip: bool) -> Offer {
        let call = |(own, route): &(StagedPair, Route)| Call {
            from: route.local,
            to: route.remote,
            pair: own.pair.id(),
        };
        let calls = self.pairs.iter().map(call).collect();
        Offer { distrusts_chip, read_depth: self.terms.read_depth, calls }
    }

    /// Connects the queue pairs as the server's `answer` says, and tests them.
    pub fn finish(
        self,
        server: &ServerInfo,
        grant: &Grant,
        answer: &[u8],
    ) -> Result<impl Fabric + use<>, Problem> {
        let Answer { pool, locks, locks_on_chip, pairs: peers } = Answer::decode(answer)
            .filter(|answer| answer.pairs.len() == self.pairs.len())
            .filter(|answer| answer.pool.len == server.pool_bytes)
            .filter(|answer| answer.locks.len == u64::from(grant.lock_count) * 8)
            .ok_or_else(garbled)?;
        let (own, route) = &self.pairs[0];
        crate::log!(debug,
            device = self.device,
            from = %route.local,
            to = %route.remote,
            queue_pairs = self.pairs.len(),
            mtu_bytes = route.mtu_bytes(),
            read_depth = self.terms.read_depth,
            traffic = ?self.terms.traffic,
            inline_bytes = own.pair.inline_bytes,
            locks_on_chip,
            "connecting to {}",
            server.node
        );
        // Nobody else touches a session's log, and what the test writes there is no redo record.
        let lanes = self.connect(&peers, pool, locks, grant.log_offset)?;

        let table = lanes.aimed_at(lanes.target.lock_table());
        let tested = selftest::lock(&lanes, &table, grant.session, grant.lock_count);
        distrusted().retain(|pool| *pool != server.pool);
        match tested {
            Ok(()) => Ok(lanes),
            Err(fault) if locks_on_chip => {
                distrusted().push(server.pool);
                let problem = Problem::passing(
                    format!("its on-chip lock table failed the self-test: {fault}"),
                    "it moves its locks to host memory when this is its only client, \
                     or when it is restarted with --host-locks",
                );
                crate::log!(warn, "{}: {problem}", server.node);
                Err(problem)
            }
            Err(fault) => Err(failed_test(&fault)),
        }
    }

    /// Connects to `peers`, and tests with the pool's bytes at `scratch`, which it leaves zero.
    pub(super) fn connect(
        self,
        peers: &[PairId],
        pool: Window,
        locks: Window,
        scratch: u64,
    ) -> Result<Lanes, Problem> {
        let (pairs, routes): (Vec<_>, Vec<_>) = self.pairs.into_iter().unzip();
        for ((own, &route), &peer) in pairs.iter().zip(&routes).zip(peers) {
            own.pair.connect(Side::Client, route, peer, self.terms)?;
        }
        let target = Target { pool, locks, order: CasOrder::default(), ordering: self.ordering };
        let lanes = Lanes::new(pairs, target, self.timeout)?;
        for (lane, &route) in lanes.each().zip(&routes) {
            selftest::reach(&lane, scratch).map_err(|fault| route.fails(&self.device, &fault))?;
        }
        let with_order = |order| lanes.aimed_at(Target { order, ..target });
        selftest::cas_order(with_order, scratch)
            .map(with_order)
            .map_err(|fault| failed_test(&fault))
    }
}

/// The open handle of one of the devices that came with `contexts`.
pub(super) fn context_of<'a>(contexts: &'a [Arc<Context>], device: &Device) -> &'a Arc<Context> {
    let found = contexts.iter().find(|context| context.name == device.name);
    found.expect("each device comes with its context")
}

fn failed_test(fault: &Fault) -> Problem {
    let cause = format!("the self-test failed: {fault}");
    match fault {
        Fault::Failed(_) => Problem::passing(cause, "check that the whole path carries the MTU"),
        Fault::Wrong(_) => {
            Problem::setup(cause, "update the NIC's firmware, or use the tcp fabric")
        }
    }
}

pub(super) fn garbled() -> Problem {
    Problem::setup("the other side's RDMA message makes no sense", "run one version on all hosts")
}
