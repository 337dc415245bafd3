//! Closing the clients that nobody closed, so that they give back the blocks which they leased.
//!
//! The only `unsafe` gives the interpreter a plain function to call as it ends.

use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;

use farleaf::block_on;
use farleaf_fabric::fork;
use farleaf_fabric::sync::Mutex;
use futures_util::future::join_all;
use pyo3::prelude::*;

use crate::link::Link;

/// How long a close that nobody asked for, and that Ctrl-C cannot stop, waits for the servers.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// Only a thread that holds the GIL locks this.
static LINKS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());

pub fn enrol(link: &Arc<Link>) {
    let mut links = LINKS.lock();
    links.retain(|link| link.strong_count() > 0);
    links.push(Arc::downgrade(link));
}

/// Runs the `closes` on another thread, and waits for them with the GIL released.
pub fn close_patiently(closes: impl IntoIterator<Item: Future<Output = ()> + Send + 'static>) {
    let (closes, (end, ended)) = (join_all(closes), mpsc::channel());
    // With no thread they are dropped, and the library closes each client on this one.
    let _ = fork::spawn(c"farleaf-close", move || {
        block_on(closes);
        let _ = end.send(());
    });
    let mut wait = Some(move || _ = ended.recv_timeout(CLOSE_PATIENCE));
    Python::try_attach(|py| wait.take().map(|wait| py.detach(wait)));
    wait.into_iter().for_each(|wait| wait());
}

/// Closes every client of this process.
#[pyfunction]
pub fn close_all() {
    let links = Vec::from_iter(LINKS.lock().iter().filter_map(Weak::upgrade));
    if !links.is_empty() {
        close_patiently(links.iter().map(|link| link.close()));
    }
}

/// Has [`close_all`] run after the last Python code, so that `atexit` handlers and finalizers can
/// still use their trees.
#[allow(unsafe_code)]
pub fn close_all_at_exit(py: Python<'_>) -> PyResult<()> {
    extern "C" fn at_exit() {
        // The panic hook has already reported it.
        let _ = std::panic::catch_unwind(close_all);
    }
    // SAFETY: the GIL is held. The function does not unwind, and by the time it runs `try_attach`
    // finds no interpreter.
    if unsafe { pyo3::ffi::Py_AtExit(Some(at_exit)) } != 0 {
        // The interpreter has room for only 32 such functions.
        py.import("atexit")?.call_method1("register", (wrap_pyfunction!(close_all, py)?,))?;
    }
    Ok(())
}
