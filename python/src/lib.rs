//! `farleaf._native`: the library's async API, as calls that Python can wait for in two ways.
//!
//! Each method checks and copies its arguments, and returns a `call::Call`. The classes in
//! `farleaf` block on that, and those in `farleaf.aio` await it. No future touches the interpreter,
//! so none ever waits for the GIL while it holds a leaf's lock.

mod arguments;
mod bell;
mod call;
mod client;
mod commands;
mod exit;
mod failure;
mod job;
mod link;
mod load;
mod scan;
mod transaction;
mod tree;

use pyo3::prelude::*;

// Several mutexes here rely on the GIL, which keeps a fork from finding them locked.
#[pymodule(name = "_native", gil_used = true)]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("MAX_KEY_BYTES", farleaf::MAX_KEY_BYTES)?;
    module.add("MAX_VALUE_BYTES", farleaf::MAX_VALUE_BYTES)?;
    module.add_class::<bell::Bell>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<client::Client>()?;
    module.add_class::<load::Loader>()?;
    module.add_class::<scan::Scan>()?;
    module.add_class::<transaction::Run>()?;
    module.add_class::<tree::Tree>()?;
    module.add_function(wrap_pyfunction!(commands::run_farleaf, module)?)?;
    module.add_function(wrap_pyfunction!(commands::run_memory_server, module)?)?;
    module.add_function(wrap_pyfunction!(exit::close_all, module)?)?;
    exit::close_all_at_exit(module.py())
}
