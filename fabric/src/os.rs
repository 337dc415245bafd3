//! What several of the commands ask of the host.
//!
//! Safety argument: the one raw call fills in a local.

use std::net::IpAddr;

/// An address of one of this network namespace's interfaces.
#[derive(Clone, Debug)]
pub struct Address {
    /// The interface's name.
    pub interface: String,
    /// Its index, which means nothing in another namespace.
    pub index: u32,
    /// Whether it has a link.
    pub is_running: bool,
    /// The address.
    pub ip: IpAddr,
}

/// Every address of this network namespace, or none if they cannot be listed.
pub fn addresses() -> Vec<Address> {
    let address = |found: if_addrs::Interface| Address {
        // An alias such as `ib0:1` is no interface of its own.
        interface: found.name.split(':').next().unwrap_or_default().into(),
        index: found.index.unwrap_or(0),
        is_running: found.is_oper_up(),
        ip: found.ip(),
    };
    if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(address).collect()
}

/// Holds back this thread's signals during `work`, so that none meets a half-installed handler.
/// Threads that `work` starts hold theirs back for good.
#[allow(unsafe_code)]
pub fn with_signals_held<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid `sigset_t`, and the calls only use these two.
    let before = unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        before
    };
    let result = work();
    // SAFETY: the set is the one that the call above gave.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    result
}

/// Whether this process ignores `signal`, as it does SIGHUP under `nohup`.
#[allow(unsafe_code)]
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
