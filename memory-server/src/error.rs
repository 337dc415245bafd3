//! Why a server could not start or stop.

/// Why a server could not start or stop. The text names the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or does not go with another.
    #[error("{0}")]
    Settings(String),
    /// The pool file was refused, and is as it was.
    #[error("{0}")]
    PoolFile(String),
    /// Another running server has this one's id.
    #[error("{0}")]
    IdTaken(String),
    /// The host would not give something that is needed, such as memory, a port or a device.
    #[error("{0}")]
    Host(String),
}

/// For `map_err`: the host failed at `doing`.
pub(crate) fn cannot(doing: impl std::fmt::Display) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Error::Host(format!("cannot {doing}: {error}"))
}
