//! Errors, and the exception of `farleaf._errors` that each becomes.

use farleaf::Error;
use pyo3::prelude::*;

/// An error that any thread can make, pass on and drop.
pub enum Failure {
    Library(Error),
    /// The name of an exception, and its message.
    Own(&'static str, String),
}

impl Failure {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Own("InvalidArgumentError", message.into())
    }

    pub fn other(message: impl Into<String>) -> Self {
        Self::Own("Error", message.into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

/// Only for a thread that holds the GIL.
impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| {
            let made = match failure {
                Failure::Library(error) => describe(py, &error),
                Failure::Own(class, message) => exception(py, class, message),
            };
            made.map_or_else(|error| error, PyErr::from_value)
        })
    }
}

fn exception<'py>(py: Python<'py>, class: &str, message: String) -> PyResult<Bound<'py, PyAny>> {
    py.import("farleaf._errors")?.getattr(class)?.call1((message,))
}

fn describe<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let made = exception(py, class_of(error), error.to_string())?;
    match error {
        Error::Refused { kind, .. } => made.setattr("kind", format!("{kind:?}"))?,
        Error::Partial { written, cause, .. } => {
            made.setattr("done", written)?;
            made.setattr("__cause__", describe(py, cause)?)?;
        }
        Error::PartlyDeleted { deleted, cause, .. } => {
            made.setattr("done", deleted)?;
            made.setattr("__cause__", describe(py, cause)?)?;
        }
        _ => {}
    }
    Ok(made)
}

fn class_of(error: &Error) -> &'static str {
    match error {
        Error::TreeExists { .. } => "TreeExistsError",
        Error::TreeDropped { .. } => "TreeDroppedError",
        Error::Refused { .. } => "RefusedError",
        Error::Unavailable { .. } => "UnavailableError",
        Error::Timeout { .. } => "TimedOutError",
        Error::PoolFull { .. } => "PoolFullError",
        Error::DataLost { .. } => "DataLostError",
        Error::Corrupt { .. } => "CorruptError",
        Error::Conflict { .. } => "ConflictError",
        _ if error.is_outcome_unknown() => "OutcomeUnknownError",
        _ if error.is_invalid_input() => "InvalidArgumentError",
        _ => "Error",
    }
}
