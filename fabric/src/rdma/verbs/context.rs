//! Finding, opening and querying devices.

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::{fs, io, mem, ptr, slice};

use rdma_mummy_sys as sys;

use super::{Raw, checked, destroyed};
use crate::fork::PerProcess;
use crate::os::{self, Address};
use crate::rdma::choose;
use crate::rdma::device::{
    Device, Gid, Port, PortState, Protocol, is_ipoib_on, megabits_per_second,
};
use crate::rdma::problem::Problem;
use crate::sync::Mutex;

/// `IBV_QPF_GRH_REQUIRED`, which the bindings leave out.
const PORT_NEEDS_GRH: u8 = 1;

/// The vendor that `rxe` reports. Old kernels report zero, and it is then taken for hardware.
const SOFT_ROCE_VENDOR: u32 = 0xFF_FFFF;

/// A process opens each device once, however many sessions it has.
static OPEN: PerProcess<Mutex<Vec<Weak<Context>>>> = PerProcess::new();

/// An open device and its one protection domain.
pub struct Context {
    pub name: String,
    speaks_infiniband: bool,
    /// The device's folder in sysfs, if this process can see it.
    folder: Option<PathBuf>,
    has_failed: AtomicBool,
    pub(super) raw: Raw<sys::ibv_context>,
    pub(super) domain: Raw<sys::ibv_pd>,
}

/// Every device that can be opened, with how it stands now. Never empty.
pub fn open_all() -> Result<(Vec<Arc<Context>>, Vec<Device>), Problem> {
    let mut open = OPEN.get_or_init(Mutex::default).lock();
    open.retain(|context| context.strong_count() > 0);
    let mut count = 0;
    // SAFETY: the call takes a pointer to a live integer.
    let list = Raw::new(unsafe { sys::ibv_get_device_list(&mut count) }).map_err(no_list)?;
    // SAFETY: the list has `count` entries, and is freed only after the loop.
    let entries = unsafe { slice::from_raw_parts(list.get(), count as usize) };
    let (mut contexts, mut devices, mut problem) = (Vec::new(), Vec::new(), None);
    for &entry in entries {
        // SAFETY: the entry is a live device, whose name is a C string.
        let name = unsafe { CStr::from_ptr((*entry).name.as_ptr()) }.to_string_lossy();
        let is_it = |context: &Arc<Context>| context.name == name && !context.is_gone();
        let known = open.iter().filter_map(Weak::upgrade).find(is_it);
        let context = known.map(Ok).unwrap_or_else(|| {
            // SAFETY: the entry is a live device.
            let context = Arc::new(unsafe { Context::open(entry, &name) }?);
            open.push(Arc::downgrade(&context));
            Ok(context)
        });
        match context.and_then(|context| Ok((context.query()?, context))) {
            Ok((device, context)) => {
                devices.push(device);
                contexts.push(context);
            }
            Err(error) => problem = Some(cannot_open(&name, &error)),
        }
    }
    // SAFETY: the list is not used again. Devices that were opened outlive it.
    unsafe { sys::ibv_free_device_list(list.get()) };
    match problem {
        _ if devices.is_empty() => return Err(problem.unwrap_or_else(no_device)),
        Some(problem) => crate::log!(debug, "{problem}"),
        None => {}
    }
    Ok((contexts, devices))
}

fn no_list(error: io::Error) -> Problem {
    if error.raw_os_error() != Some(libc::EOPNOTSUPP) {
        return no_device();
    }
    let (cause, cure) =
        ("libibverbs is not installed", "install libibverbs1 and ibverbs-providers");
    if kernel_device().is_some() {
        Problem::setup(cause, cure)
    } else {
        Problem::absent(cause, cure)
    }
}

fn no_device() -> Problem {
    match kernel_device() {
        Some(name) => Problem::setup(
            format!("the kernel has the RDMA device {name}, and libibverbs cannot reach it"),
            "install ibverbs-providers, run `modprobe ib_uverbs`, \
             and pass /dev/infiniband to any container",
        ),
        None => Problem::absent(
            "this host has no RDMA device",
            "load the NIC's RDMA driver, or use the tcp fabric",
        ),
    }
}

fn kernel_device() -> Option<String> {
    let first = fs::read_dir("/sys/class/infiniband").ok()?.next()?.ok()?;
    Some(first.file_name().to_string_lossy().into_owned())
}

pub fn cannot_open(name: &str, error: &io::Error) -> Problem {
    let cure = match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => "install rdma-core 32 or later",
        Some(libc::EMFILE) => "raise `ulimit -n`",
        _ => "let this user read and write /dev/infiniband/uverbs*",
    };
    Problem::setup(format!("cannot open {name}: {error}"), cure)
}

impl Context {
    /// # Safety
    ///
    /// `device` must be an entry of a device list that has not been freed.
    unsafe fn open(device: *mut sys::ibv_device, name: &str) -> io::Result<Self> {
        // SAFETY: as the caller promises. The context is closed only if nothing will own it.
        unsafe {
            let raw = Raw::new(sys::ibv_open_device(device))?;
            let domain = Raw::new(sys::ibv_alloc_pd(raw.get()))
                .inspect_err(|_| destroyed("context", sys::ibv_close_device(raw.get())))?;
            let transport = (*device).transport_type;
            let speaks_infiniband = transport == sys::ibv_transport_type::IBV_TRANSPORT_IB;
            let folder =
                PathBuf::from(&*CStr::from_ptr((*device).dev_path.as_ptr()).to_string_lossy());
            let (folder, has_failed) = (folder.exists().then_some(folder), false.into());
            Ok(Self { name: name.into(), speaks_infiniband, folder, has_failed, raw, domain })
        }
    }

    /// A descriptor that is readable while the device has events to [take](Self::take_events).
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is live, and keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).async_fd) }
    }

    /// Empties the queue of events. All but a failure of the device only mean that a query is due.
    pub fn take_events(&self) {
        // SAFETY: the descriptor is the context's, and the command takes an integer. The library
        // fills in each event, which is acknowledged at once, since destroying its subject waits
        // for that. The type is read as a number, since a newer library has more of them.
        unsafe {
            if libc::fcntl(self.events().as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) != 0 {
                return;
            }
            let mut event = mem::MaybeUninit::<sys::ibv_async_event>::zeroed();
            while sys::ibv_get_async_event(self.raw.get(), event.as_mut_ptr()) == 0 {
                let kind = (&raw const (*event.as_ptr()).event_type).cast::<u32>().read();
                let is_fatal = kind == sys::ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32;
                self.has_failed.fetch_or(is_fatal, Ordering::Relaxed);
                sys::ibv_ack_async_event(event.as_mut_ptr());
            }
        }
    }

    /// Whether the device has failed or been removed. If it comes back, it must be opened anew.
    ///
    /// The kernel cuts a ConnectX's users off, after which their calls give EIO. Some drivers
    /// instead wait for them to close the device, and only its folder goes.
    pub fn is_gone(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
            || self.folder.as_ref().is_some_and(|folder| matches!(folder.try_exists(), Ok(false)))
            || self.query_port(1).is_err_and(|error| error.raw_os_error() == Some(libc::EIO))
    }

    /// The NUMA node that the device is attached to, if the host says.
    pub fn numa_node(&self) -> Option<u32> {
        let node = fs::read_to_string(self.folder.as_ref()?.join("device/numa_node"));
        node.ok()?.trim().parse().ok()
    }

    /// Where the partition `key` is in the table of `port`. Zero stands for the first entry.
    pub fn partition_index(&self, port: u8, key: u16) -> Result<u16, Problem> {
        if key == 0 {
            return Ok(0);
        }
        let entry = |index: u16| {
            let mut entry = 0;
            // SAFETY: the context is live, and the call takes a pointer to a live integer.
            checked(unsafe {
                sys::ibv_query_pkey(self.raw.get(), port, index.into(), &mut entry)
            })?;
            Ok(u16::from_be(entry))
        };
        let table = self.query_port(port).and_then(|it| (0..it.pkey_tbl_len).map(entry).collect());
        let table: Vec<u16> = table.map_err(|error| cannot_open(&self.name, &error))?;
        choose::partition_index(&format!("{} port {port}", self.name), &table, key)
    }

    /// How the device stands now.
    pub fn query(&self) -> io::Result<Device> {
        // SAFETY: the context is live, and the library fills in plain data.
        let all = unsafe {
            let mut all: sys::ibv_device_attr_ex = mem::zeroed();
            checked(sys::ibv_query_device_ex(self.raw.get(), ptr::null(), &mut all))?;
            all
        };
        let basic = all.orig_attr;
        let ports = (1..=basic.phys_port_cnt).map(|number| self.query_port(number));
        let ports = ports.collect::<io::Result<Vec<_>>>()?;
        let gids = self.query_gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
        let own = os::addresses();
        let has_atomics = basic.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE;
        Ok(Device {
            name: self.name.clone(),
            capable: self.speaks_infiniband && has_atomics,
            is_soft_roce: basic.vendor_id == SOFT_ROCE_VENDOR,
            max_send_depth: basic.max_qp_wr as u32,
            max_reads_sent: basic.max_qp_init_rd_atom as u32,
            max_reads_served: basic.max_qp_rd_atom as u32,
            on_chip_bytes: all.max_dm_size,
            ports: ports
                .iter()
                .zip(1..=u8::MAX)
                .map(|(raw, n)| port(n, raw, &gids, &own))
                .collect(),
        })
    }

    fn query_port(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        // SAFETY: the context is live, and the library fills in plain data.
        unsafe {
            let mut port = mem::zeroed();
            checked(sys::ibv_query_port(self.raw.get(), number, &mut port)).map(|()| port)
        }
    }

    fn query_gids(&self, most: usize) -> io::Result<Vec<sys::ibv_gid_entry>> {
        // SAFETY: an entry is plain data.
        let mut gids = vec![unsafe { mem::zeroed() }; most.max(1)];
        // SAFETY: the context is live, and the vector has room for as many entries as it says.
        let found =
            unsafe { sys::ibv_query_gid_table(self.raw.get(), gids.as_mut_ptr(), gids.len(), 0) };
        checked(found.min(0) as _)?;
        gids.truncate(found as usize);
        Ok(gids)
    }
}

fn port(
    number: u8,
    raw: &sys::ibv_port_attr,
    entries: &[sys::ibv_gid_entry],
    own: &[Address],
) -> Port {
    use sys::ibv_port_state::{IBV_PORT_ACTIVE, IBV_PORT_ARMED, IBV_PORT_INIT};
    let mtu_bytes = |code: u32| 128 << code.clamp(1, 5);
    let speed = raw.active_speed_ex.max(raw.active_speed.into());
    let entries = entries.iter().filter(|entry| entry.port_num == number.into());
    let gids = Vec::from_iter(entries.filter_map(|entry| Some((gid(entry)?, entry.ndev_ifindex))));
    // The table lists the GIDs of every namespace, each with an interface's index in its own.
    let is_foreign = |(gid, interface): &&(Gid, u32)| {
        gid.protocol != Protocol::InfiniBand
            && !own.iter().any(|it| it.index == *interface && gid.is(it.ip))
    };
    let is_ipoib = |address: &&Address| {
        let hardware =
            || fs::read_to_string(format!("/sys/class/net/{}/address", address.interface));
        let native = gids.first().filter(|(gid, _)| gid.protocol == Protocol::InfiniBand);
        native.is_some_and(|(gid, _)| hardware().is_ok_and(|hardware| is_ipoib_on(&hardware, gid)))
    };
    Port {
        number,
        state: match raw.state {
            IBV_PORT_ACTIVE => PortState::Active,
            IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Unmanaged,
            _ => PortState::Down,
        },
        lid: raw.lid,
        needs_grh: raw.flags & PORT_NEEDS_GRH != 0,
        mtu_bytes: mtu_bytes(raw.active_mtu),
        max_mtu_bytes: mtu_bytes(raw.max_mtu),
        megabits_per_second: megabits_per_second(raw.active_width, speed),
        foreign_gids: gids.iter().filter(is_foreign).map(|(gid, _)| gid.index).collect(),
        ipoib: own.iter().filter(is_ipoib).map(|address| address.ip).collect(),
        gids: gids.iter().map(|(gid, _)| *gid).collect(),
    }
}

/// `None` past the 256 indexes that a queue pair can name.
fn gid(entry: &sys::ibv_gid_entry) -> Option<Gid> {
    Some(Gid {
        index: entry.gid_index.try_into().ok()?,
        protocol: match entry.gid_type {
            sys::IBV_GID_TYPE_IB => Protocol::InfiniBand,
            sys::IBV_GID_TYPE_ROCE_V1 => Protocol::RoceV1,
            sys::IBV_GID_TYPE_ROCE_V2 => Protocol::RoceV2,
            _ => return None,
        },
        // SAFETY: both sides of the union are 16 plain bytes.
        address: Ipv6Addr::from(unsafe { entry.gid.raw }),
    })
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made from these held an `Arc` of this, and so is gone.
        unsafe {
            destroyed("protection domain", sys::ibv_dealloc_pd(self.domain.get()));
            destroyed("context", sys::ibv_close_device(self.raw.get()));
        }
    }
}
