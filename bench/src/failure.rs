//! Why a run ends early.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// A result was wrong.
    Wrong(String),
    /// The arguments or a file are wrong.
    Usage(String),
    /// A server, memcached or another process failed.
    Cluster(String),
    Interrupted,
}

impl Failure {
    pub fn cluster(cause: impl fmt::Display) -> Self {
        Self::Cluster(cause.to_string())
    }

    /// Adds why other processes left, a line each, if their leaving may have caused this.
    pub fn beside(self, others: &[Self]) -> Self {
        let Self::Cluster(own) = &self else { return self };
        let others = others.iter().filter(|other| **other != self).map(Self::to_string);
        Self::Cluster([own.clone()].into_iter().chain(others).collect::<Vec<_>>().join("\n"))
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Wrong(_) => 1,
            Self::Usage(_) => 2,
            Self::Cluster(_) => 3,
            Self::Interrupted => 130,
        }
    }
}

impl From<farleaf::Error> for Failure {
    fn from(error: farleaf::Error) -> Self {
        if error.is_invalid_input() { Self::Usage(error.to_string()) } else { Self::cluster(error) }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wrong(why) | Self::Usage(why) | Self::Cluster(why) => f.write_str(why),
            Self::Interrupted => f.write_str("interrupted"),
        }
    }
}
