//! What can go wrong in a back end.

/// Every message is one line that a user can act on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A network or a call whose sizes disagree.
    #[error("{0}")]
    Shape(String),
    /// A valid network that this back end cannot run.
    #[error("{0}")]
    Unsupported(String),
    #[error("{what} needs {} MiB of {memory}, but only {} MiB is free", .needed.div_ceil(1 << 20), .free >> 20)]
    OutOfMemory { what: String, memory: &'static str, needed: usize, free: usize },
    /// The machine has no card of the kind asked for.
    #[error("{0}")]
    NoDevice(String),
    /// A card is there but cannot be used; the text says what to install.
    #[error("{0}")]
    MissingLibrary(String),
    /// The machine has no NVRTC that suits the card and its driver. One of this major version would.
    #[error("{why}")]
    NoNvrtc { major: i32, why: String },
    /// The driver or the kernel compiler failed.
    #[error("{0}")]
    Device(String),
    /// Weights could not be read from their file.
    #[error("{0}")]
    Unreadable(String),
    /// A back end's result is not the reference's.
    #[error("{0}")]
    Mismatch(String),
}

pub type Result<T> = std::result::Result<T, Error>;
