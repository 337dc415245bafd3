//! A server's side: it registers its pool, places the lock table, and joins queue pairs. After
//! that its CPU takes no part.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use farleaf_common::units::format_size;

use super::choose::{self, Route, Selection};
use super::client::{Dialing, context_of, garbled};
use super::device::{Device, Traffic};
use super::lane::{Lanes, private_memory};
use super::problem::{Problem, Standing, memlock_bytes};
use super::queue::Target;
use super::selftest::{self, SCRATCH_BYTES};
use super::verbs::{self, Chip, Completions, Context, Pair, Region, Side, Terms};
use super::wire::{Advert, Answer, Offer, Window, Wire};
use crate::VerbOrder;
use crate::memory::{LockTable, Memory, Pages};
use crate::sync::Mutex;

const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(5);

/// Every device of this host, with how much on-chip memory it grants now.
pub fn survey() -> Result<Vec<(Device, u64)>, Problem> {
    let (contexts, devices) = verbs::open_all()?;
    let granted = |(device, context)| {
        let bytes = granted_on_chip(&context, &device);
        (device, bytes.unwrap_or(0))
    };
    Ok(devices.into_iter().zip(contexts).map(granted).collect())
}

fn granted_on_chip(context: &Arc<Context>, device: &Device) -> Option<u64> {
    choose::most_on_chip(device.on_chip_bytes, |len| Chip::allocate(context, len).ok().map(|_| len))
}

/// A device that has been seen to work. Its methods block.
pub struct Nic {
    context: Arc<Context>,
    device: Device,
    selection: Selection,
    listen: IpAddr,
    /// Whether it has had an address that somebody set up.
    had_address: AtomicBool,
    advert: Mutex<Advert>,
    /// Why no client can be joined just now.
    outage: Mutex<Option<Problem>>,
    /// A server posts nothing, so all its queue pairs share one queue that stays empty.
    completions: Arc<Completions>,
    scratch: Region,
}

impl Nic {
    /// Chooses a device for a server that listens on `listen`, and has it run verbs on itself.
    pub fn open(selection: &Selection, listen: IpAddr, traffic: Traffic) -> Result<Self, Problem> {
        let (contexts, devices) = verbs::open_all()?;
        let choose::Candidate { device, endpoints } =
            choose::for_server(&devices, selection, listen)?;
        let context = context_of(&contexts, device);
        let nic = Self {
            context: context.clone(),
            device: device.clone(),
            selection: selection.clone(),
            listen,
            had_address: (!endpoints[0].gid.is_link_local()).into(),
            advert: Mutex::new(Advert {
                reads_served: device.max_reads_served,
                endpoints,
                traffic,
            }),
            outage: Mutex::default(),
            completions: Completions::new(context, 1)?,
            scratch: Region::shared(context, private_memory(SCRATCH_BYTES as u64)?)?,
        };
        nic.loopback(nic.scratch.window())?;
        Ok(nic)
    }

    /// The device and its best endpoint, for people to read.
    pub fn describe(&self) -> String {
        format!("{} {}", self.device.name, self.advert.lock().endpoints[0])
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.device.name
    }

    /// Gives `pool` all its pages, near the NIC, since they can be neither moved nor made huge once
    /// they are pinned.
    fn place(&self, pool: &Memory) -> Result<(), Problem> {
        if memlock_bytes().is_some_and(|limit| limit < pool.len()) {
            return Ok(()); // It is about to be refused.
        }
        let name = self.name();
        match self.context.numa_node().map(|node| (node, pool.prefer_node(node))) {
            Some((node, Ok(true))) => {
                crate::log!(info, "placing the pool on NUMA node {node}, with {name}")
            }
            Some((node, Err(error))) => {
                crate::log!(
                    warn,
                    "cannot place the pool on NUMA node {node}, with {name}: {error}"
                );
            }
            _ => {}
        }
        pool.back(0, pool.len()).map_err(|error| {
            let cause = format!("cannot get all {} of the pool: {error}", format_size(pool.len()));
            Problem::setup(cause, "lower --size, or make room on the pool file's file system")
        })
    }

    /// How many locks fit on the chip, if it grants any memory. A new pool should have no more.
    pub fn on_chip_lock_count(&self) -> Option<u32> {
        granted_on_chip(&self.context, &self.device).map(|bytes| (bytes / 8) as u32)
    }

    /// Opens `pool` to clients. The locks go on the chip if `may_use_chip` and they work there, and
    /// otherwise stay at `locks` in the pool. No session may be unfinished.
    pub fn serve(
        self,
        pool: Arc<Memory>,
        locks: LockTable,
        may_use_chip: bool,
    ) -> Result<Server, Problem> {
        self.place(&pool)?;
        let pool = Region::shared(&self.context, pool)?;
        let len = u64::from(locks.count) * 8;
        let in_host =
            Window { address: pool.window().address + locks.offset, len, ..pool.window() };
        let chip = (may_use_chip && self.device.on_chip_bytes > 0).then(|| {
            Chip::allocate(&self.context, len)
                .map(|chip| Table { window: chip.window(), _memory: Box::new(chip) })
                .map_err(|error| format!("it does not grant {}: {error}", format_size(len)))
        });
        let chip = chip.and_then(|chip| self.tested(chip));
        Ok(Server {
            chip: Mutex::new(chip),
            in_host,
            pages: pool.memory.pages_now(),
            pool,
            nic: self,
        })
    }

    fn tested(&self, table: Result<Table, String>) -> Option<Arc<Table>> {
        let test = |table: Table| {
            let (lanes, _peers) = self.loopback(table.window).map_err(|problem| problem.cause)?;
            let whole_table = lanes.aimed_at(lanes.target.lock_table());
            // Clients may be in native order, which is the harder test.
            let native = lanes.aimed_at(Target { ordering: VerbOrder::Native, ..lanes.target });
            let pair: Vec<_> = native.each().collect();
            selftest::words(&whole_table, 0, table.window.len as usize)
                .and_then(|()| selftest::publishing(&pair[0], &pair[1], 0))
                .map_err(|fault| format!("it failed the self-test: {fault}"))?;
            Ok(Arc::new(table))
        };
        table.and_then(test).inspect_err(|why| self.warn_of_chip(why)).ok()
    }

    fn warn_of_chip(&self, why: &str) {
        let name = &self.device.name;
        crate::log!(
            warn,
            "keeping the locks in host memory, and not in the memory of {name}: {why}"
        );
    }

    /// Two tested queue pairs from this NIC to its scratch memory and `locks`, with their peers.
    fn loopback(&self, locks: Window) -> Result<(Lanes, Vec<Pair>), Problem> {
        let advert = self.advert.lock().clone();
        let routes =
            [Route { local: advert.endpoints[0], remote: advert.endpoints[0] }; 2].into_iter();
        let (context, device, ordering) = (&self.context, &self.device, VerbOrder::Strict);
        let dialing = Dialing::new(context, device, routes, &advert, ordering, LOOPBACK_TIMEOUT)?;
        let peers = self.accept(&dialing.offer(false))?;
        let ids: Vec<_> = peers.iter().map(Pair::id).collect();
        Ok((dialing.connect(&ids, self.scratch.window(), locks, 0)?, peers))
    }

    fn accept(&self, offer: &Offer) -> Result<Vec<Pair>, Problem> {
        self.outage.lock().clone().map_or(Ok(()), Err)?;
        let advert = self.advert.lock().clone();
        let terms = Terms { read_depth: offer.read_depth, traffic: advert.traffic };
        let calls = offer.calls.iter().map(|call| {
            let route = Route { local: call.to, remote: call.from };
            if u32::from(offer.read_depth) > advert.reads_served || !route.is_possible() {
                return Err(garbled());
            }
            if !advert.endpoints.contains(&call.to) {
                let cause = format!("{} no longer has {}", self.name(), call.to);
                return Err(Problem::passing(cause, "connect again"));
            }
            let pair = Pair::new(&self.completions, 1, 0)?;
            pair.connect(Side::Server, route, call.pair, terms)?;
            Ok(pair)
        });
        calls.collect()
    }
}

/// A lock table outside the pool.
struct Table {
    window: Window,
    _memory: Box<dyn Send + Sync>,
}

/// A pool that is open to RDMA clients.
pub struct Server {
    /// Each attachment holds an `Arc` of it, so the count says whether a lock there can matter.
    chip: Mutex<Option<Arc<Table>>>,
    in_host: Window,
    pages: Pages,
    pool: Region,
    nic: Nic,
}

impl Server {
    /// What a client needs in order to make an offer.
    pub fn advert(&self) -> Vec<u8> {
        self.nic.advert.lock().encode()
    }

    /// The device.
    pub fn nic(&self) -> &Nic {
        &self.nic
    }

    /// What the pool is pinned on.
    pub fn pages(&self) -> Pages {
        self.pages
    }

    /// A descriptor that becomes readable when it is time to [`refresh`](Self::refresh). Not every
    /// change is an event, and another server of this process on the same device may take one.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.nic.context.events()
    }

    /// Looks at the device again, and advertises what it has now. It blocks.
    pub fn refresh(&self) -> Standing {
        let nic = &self.nic;
        nic.context.take_events();
        if nic.context.is_gone() {
            return Standing::Gone;
        }
        let devices = match nic.context.query() {
            Ok(device) => [device],
            // What was advertised may well still work.
            Err(error) => return Standing::Amiss(verbs::cannot_open(nic.name(), &error)),
        };
        let chosen = choose::for_server(&devices, &nic.selection, nic.listen);
        let chosen = chosen.map_err(|problem| Problem::passing(problem.cause, problem.cure));
        *nic.outage.lock() = chosen.as_ref().err().cloned();
        let endpoints = match chosen {
            Ok(candidate) => candidate.endpoints,
            Err(problem) => return Standing::Amiss(problem),
        };
        let has_address = !endpoints[0].gid.is_link_local();
        nic.advert.lock().endpoints = endpoints;
        if nic.had_address.fetch_or(has_address, Ordering::Relaxed) && !has_address {
            let cause = format!("{} has lost its IP address", nic.name());
            return Standing::Amiss(Problem::passing(cause, "give its network interface one"));
        }
        Standing::Fine
    }

    /// Whether the lock table is in the NIC's own memory.
    pub fn locks_on_chip(&self) -> bool {
        self.chip.lock().is_some()
    }

    /// Joins a client's queue pairs, and gives the answer to send it. It blocks.
    pub fn attach(&self, offer: &[u8]) -> Result<(Attachment, Vec<u8>), Problem> {
        let offer = Offer::decode(offer).ok_or_else(garbled)?;
        let chip = self.table_for(&offer);
        let pairs = self.nic.accept(&offer)?;
        let answer = Answer {
            pool: self.pool.window(),
            locks: chip.as_ref().map_or(self.in_host, |table| table.window),
            locks_on_chip: chip.is_some(),
            pairs: pairs.iter().map(Pair::id).collect(),
        };
        Ok((Attachment { pairs: Mutex::new(pairs), _chip: chip }, answer.encode()))
    }

    /// The locks can leave the chip only if every session that used them there is finished.
    /// Otherwise a client that distrusts it gets it again, to test once more.
    fn table_for(&self, offer: &Offer) -> Option<Arc<Table>> {
        let mut chip = self.chip.lock();
        if chip.take_if(|table| offer.distrusts_chip && Arc::strong_count(table) == 1).is_some() {
            self.nic.warn_of_chip("it failed a client's self-test");
        }
        chip.clone()
    }
}

/// One session's queue pairs. Keep it until the session is finished, not just fenced.
pub struct Attachment {
    pairs: Mutex<Vec<Pair>>,
    _chip: Option<Arc<Table>>,
}

impl Attachment {
    /// Destroys the queue pairs. When it returns, no verb of the session can land.
    pub fn fence(&self) {
        self.pairs.lock().clear();
    }
}

#[cfg(test)]
mod tests;
