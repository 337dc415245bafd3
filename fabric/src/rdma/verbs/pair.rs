//! Reliable-connection queue pairs and their completion queues.

use std::ffi::CStr;
use std::mem::{self, MaybeUninit};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{io, ptr};

use rdma_mummy_sys::{self as sys, ibv_qp_attr_mask as mask, ibv_qp_state as state};

use super::region::OPEN_TO_PEERS;
use super::{Context, Raw, Region, checked, destroyed, pinning};
use crate::rdma::choose::Route;
use crate::rdma::device::Traffic;
use crate::rdma::problem::Problem;
use crate::rdma::queue::{Local, Op, Request};
use crate::rdma::wire::{NUMBER_MASK, PairId};

/// A packet is sent again after 4.096 µs times two to this power, and a connection is broken after
/// `RETRIES` more tries: about two seconds in all. Soft-RoCE takes seven retries to mean for ever.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 6;
const HOP_LIMIT: u8 = 64;

const COMPLETIONS_PER_POLL: usize = 32;

/// A completion queue, and a descriptor to sleep on until it has an entry.
pub struct Completions {
    raw: Raw<sys::ibv_cq>,
    channel: Channel,
}

struct Channel {
    raw: Raw<sys::ibv_comp_channel>,
    context: Arc<Context>,
}

/// The number of the latest request that has succeeded, or why one failed.
pub type Completion = Result<u64, String>;

impl Completions {
    pub fn new(context: &Arc<Context>, depth: usize) -> Result<Arc<Self>, Problem> {
        let failed =
            |error| pinning(format!("make a completion queue on {}", context.name), &error);
        // SAFETY: the context is live.
        let raw = Raw::new(unsafe { sys::ibv_create_comp_channel(context.raw.get()) });
        let channel = Channel { raw: raw.map_err(failed)?, context: context.clone() };
        // SAFETY: the descriptor is the channel's, and the command takes an integer.
        checked(unsafe { libc::fcntl(channel.fd(), libc::F_SETFL, libc::O_NONBLOCK) })
            .map_err(failed)?;
        // SAFETY: the context and the channel are live.
        let raw = Raw::new(unsafe {
            sys::ibv_create_cq(context.raw.get(), depth as _, ptr::null_mut(), channel.raw.get(), 0)
        });
        Ok(Arc::new(Self { raw: raw.map_err(failed)?, channel }))
    }

    /// Takes the entries that are there. Gives the last success, and then the first failure.
    pub fn poll(&self) -> impl Iterator<Item = Completion> + use<> {
        let (mut latest, mut failure) = (None, None);
        let mut room = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; COMPLETIONS_PER_POLL];
        let mut count = room.len();
        while count == room.len() && failure.is_none() {
            // SAFETY: the queue is live, and there is room for as many entries as are asked for.
            let got =
                unsafe { sys::ibv_poll_cq(self.raw.get(), count as _, room.as_mut_ptr().cast()) };
            count = usize::try_from(got).unwrap_or_else(|_| {
                failure = Some("the completion queue is broken".into());
                0
            });
            for entry in room[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: the library sets these two fields of every entry, even of a failed one.
                let (number, status) = unsafe { ((*entry).wr_id, (*entry).status) };
                if status != sys::ibv_wc_status::IBV_WC_SUCCESS {
                    failure = Some(explain(status));
                    break;
                }
                latest = Some(number);
            }
        }
        latest.map(Ok).into_iter().chain(failure.map(Err))
    }

    /// Gives a descriptor that the next entry to arrive will make readable.
    pub fn arm(&self) -> Option<RawFd> {
        let (mut queue, mut user_data) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel and the queue are live. Each event is acknowledged at once, since
        // destroying the queue waits for that.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.raw.get(), &mut queue, &mut user_data) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
            (sys::ibv_req_notify_cq(self.raw.get(), 0) == 0).then(|| self.channel.fd())
        }
    }
}

fn explain(status: sys::ibv_wc_status::Type) -> String {
    if status == sys::ibv_wc_status::IBV_WC_RETRY_EXC_ERR {
        return "the server's NIC does not answer".into();
    }
    // SAFETY: the library is loaded, and gives a static C string for any status.
    let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) };
    format!("a verb failed: {}", text.to_string_lossy())
}

impl Channel {
    fn fd(&self) -> RawFd {
        // SAFETY: the channel is live.
        unsafe { (*self.raw.get()).fd }
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: each queue pair that used it held an `Arc` of it, and so is gone.
        destroyed("completion queue", unsafe { sys::ibv_destroy_cq(self.raw.get()) });
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one completion queue is gone, or was never made.
        destroyed("completion channel", unsafe { sys::ibv_destroy_comp_channel(self.raw.get()) });
    }
}

/// Which end of a connection a queue pair is. A client's lets its peer touch nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

/// What both ends of a connection have agreed on.
#[derive(Clone, Copy)]
pub struct Terms {
    pub read_depth: u8,
    pub traffic: Traffic,
}

/// A queue pair. Once it is dropped, the NIC runs nothing more for it or for its peer.
pub struct Pair {
    raw: Raw<sys::ibv_qp>,
    first_packet: u32,
    pub inline_bytes: u32,
    pub completions: Arc<Completions>,
    chain: Chain,
}

/// Room to build a chain of work requests in, kept so that posting allocates nothing.
#[derive(Default)]
struct Chain(Vec<(sys::ibv_send_wr, sys::ibv_sge)>);

// SAFETY: the pointers in it are followed only during the call of `Pair::post` that set them.
unsafe impl Send for Chain {}

impl Pair {
    pub fn new(
        completions: &Arc<Completions>,
        depth: usize,
        inline_bytes: u32,
    ) -> Result<Self, Problem> {
        let context = &completions.channel.context;
        let mut wanted = sys::ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: completions.raw.get(),
            recv_cq: completions.raw.get(),
            srq: ptr::null_mut(),
            cap: sys::ibv_qp_cap {
                max_send_wr: depth as u32,
                // Nothing is ever received, but some drivers refuse an empty queue.
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            },
            qp_type: sys::ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain and the completion queue are live.
        let raw = Raw::new(unsafe { sys::ibv_create_qp(context.domain.get(), &mut wanted) })
            .map_err(|error| pinning(format!("make a queue pair on {}", context.name), &error))?;
        Ok(Self {
            raw,
            first_packet: fastrand::u32(..=NUMBER_MASK),
            inline_bytes,
            completions: completions.clone(),
            chain: Chain::default(),
        })
    }

    pub fn id(&self) -> PairId {
        // SAFETY: the queue pair is live.
        PairId { number: unsafe { (*self.raw.get()).qp_num }, first_packet: self.first_packet }
    }

    /// Joins this to `peer`. On RoCE it waits for the peer's address to be resolved.
    pub fn connect(
        &self,
        side: Side,
        route: Route,
        peer: PairId,
        terms: Terms,
    ) -> Result<(), Problem> {
        let context = &self.completions.channel.context;
        let partition = context.partition_index(route.local.port, terms.traffic.partition)?;
        self.start(side, route, peer, terms, partition)
            .map_err(|error| route.fails(&context.name, &error))
    }

    fn start(
        &self,
        side: Side,
        route: Route,
        peer: PairId,
        Terms { read_depth, traffic }: Terms,
        partition_index: u16,
    ) -> io::Result<()> {
        let Route { local, remote } = route;
        let init = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
        self.enter(state::IBV_QPS_INIT, init, |attr| {
            (attr.port_num, attr.pkey_index) = (local.port, partition_index);
            attr.qp_access_flags = if side == Side::Server { OPEN_TO_PEERS } else { 0 };
        })?;

        let path = mask::IBV_QP_AV | mask::IBV_QP_PATH_MTU | mask::IBV_QP_DEST_QPN;
        let receive =
            mask::IBV_QP_RQ_PSN | mask::IBV_QP_MAX_DEST_RD_ATOMIC | mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(state::IBV_QPS_RTR, path | receive, |attr| {
            attr.path_mtu = route.mtu_bytes().ilog2() - 7;
            (attr.dest_qp_num, attr.rq_psn) = (peer.number, peer.first_packet);
            attr.max_dest_rd_atomic = if side == Side::Server { read_depth } else { 1 };
            (attr.ah_attr.port_num, attr.ah_attr.dlid) = (local.port, remote.lid);
            attr.ah_attr.sl = traffic.service_level;
            if route.is_global() {
                attr.ah_attr.is_global = 1;
                attr.ah_attr.grh.dgid = sys::ibv_gid { raw: remote.gid.address.octets() };
                attr.ah_attr.grh.sgid_index = local.gid.index;
                attr.ah_attr.grh.hop_limit = HOP_LIMIT;
                attr.ah_attr.grh.traffic_class = traffic.class;
            }
        })?;

        let retry = mask::IBV_QP_TIMEOUT | mask::IBV_QP_RETRY_CNT | mask::IBV_QP_RNR_RETRY;
        let send = mask::IBV_QP_SQ_PSN | mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(state::IBV_QPS_RTS, retry | send, |attr| {
            (attr.timeout, attr.retry_cnt) = (ACK_TIMEOUT, RETRIES);
            attr.sq_psn = self.first_packet;
            attr.max_rd_atomic = if side == Side::Client { read_depth } else { 1 };
        })
    }

    /// The traffic class that the device says it gives this queue pair's packets.
    #[cfg(test)]
    pub fn traffic_class(&self) -> u8 {
        // SAFETY: the queue pair is live, and the library fills in plain data.
        unsafe {
            let (mut attr, mut made) = mem::zeroed();
            let fields = mask::IBV_QP_AV.0 as _;
            checked(sys::ibv_query_qp(self.raw.get(), &mut attr, fields, &mut made)).unwrap();
            attr.ah_attr.grh.traffic_class
        }
    }

    fn enter(
        &self,
        state: state::Type,
        fields: mask,
        set: impl FnOnce(&mut sys::ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: the attributes are plain data.
        let mut attr: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        attr.qp_state = state;
        set(&mut attr);
        let fields = (fields | mask::IBV_QP_STATE).0 as _;
        // SAFETY: the queue pair is live.
        checked(unsafe { sys::ibv_modify_qp(self.raw.get(), &mut attr, fields) })
    }

    /// Posts `requests` as one chain, with one doorbell.
    pub fn post<'a>(
        &mut self,
        staging: &Region,
        requests: impl Iterator<Item = Request<'a>>,
    ) -> io::Result<()> {
        let chain = &mut self.chain.0;
        chain.clear();
        chain.extend(requests.map(|request| work_request(request, staging)));
        let (links, mut next) = (chain.as_mut_ptr(), ptr::null_mut());
        // SAFETY: each pointer is into `chain`, which does not move until the call returns. Inline
        // bytes are borrowed for `'a`, and copied by the call. All others are in registered memory:
        // the NIC checks them against its key, and nothing holds a plain reference to them.
        unsafe {
            for link in (0..chain.len()).rev().map(|index| links.add(index)) {
                (*link).0.sg_list = &raw mut (*link).1;
                (*link).0.next = mem::replace(&mut next, &raw mut (*link).0);
            }
            if next.is_null() {
                return Ok(());
            }
            checked(sys::ibv_post_send(self.raw.get(), next, &mut ptr::null_mut()))
        }
    }
}

fn work_request(request: Request<'_>, staging: &Region) -> (sys::ibv_send_wr, sys::ibv_sge) {
    use sys::ibv_wr_opcode::{IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE};
    // SAFETY: a work request is plain data.
    let mut work: sys::ibv_send_wr = unsafe { mem::zeroed() };
    (work.wr_id, work.num_sge) = (request.number, 1);
    if request.signalled {
        work.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
    }
    let (remote_addr, rkey) = (request.remote_address, request.remote_key);
    if let Op::Cas { expect: compare_add, swap } = request.op {
        work.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
        work.wr.atomic = sys::atomic_t { remote_addr, compare_add, swap, rkey };
    } else {
        work.opcode = if request.op == Op::Read { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
        work.wr.rdma = sys::rdma_t { remote_addr, rkey };
    }
    let (addr, length) = match request.local {
        Local::Inline(bytes) => {
            work.send_flags |= sys::ibv_send_flags::IBV_SEND_INLINE.0;
            (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u32)
        }
        Local::Staged { offset, len } => (staging.memory.as_ptr().addr() as u64 + offset, len),
    };
    (work, sys::ibv_sge { addr, length, lkey: staging.local_key() })
}

impl Drop for Pair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live.
        let result = unsafe { sys::ibv_destroy_qp(self.raw.get()) };
        if result != 0 {
            // Fencing rests on this drop. A queue pair in error runs nothing either.
            let _ = self.enter(state::IBV_QPS_ERR, mask(0), |_| {});
        }
        destroyed("queue pair", result);
    }
}
