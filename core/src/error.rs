//! The one error type.

use std::path::PathBuf;

/// The result of anything in samebits that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with the values that caused it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes or lengths that do not fit together.
    #[error("wrong shape: {0}")]
    Shape(String),
    /// A tensor whose element type the op does not take.
    #[error("wrong type: {0}")]
    Type(String),
    /// An unknown option or value, or options that exclude each other.
    #[error("bad option: {0}")]
    Option(String),
    /// A tensor that lives on another device.
    #[error("wrong device: {0}")]
    WrongDevice(String),
    /// A size past one of the stated limits.
    #[error("too large: {0}")]
    TooLarge(String),
    /// The device or the host has no room.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// A checked `log2_scale` outside -32..=31.
    #[error("log2_scale is {0}, outside -32..=31")]
    Log2ScaleOutOfRange(i32),
    /// A target that is neither a class nor the ignore index.
    #[error("the target of row {row} is {target}, outside the vocabulary of {vocabulary}")]
    TargetOutOfRange {
        /// The lowest such row, with leading dimensions flattened.
        row: usize,
        /// Its target.
        target: i64,
        /// The number of classes.
        vocabulary: usize,
    },
    /// An index of a gather or a scatter that is outside its axis.
    #[error("the index {index} is outside an axis of length {len}")]
    IndexOutOfRange {
        /// The first such index.
        index: i64,
        /// The length of the axis.
        len: usize,
    },
    /// A backend that this machine or this build lacks. The text says how to get it.
    #[error("no such device: {0}")]
    Unavailable(String),
    /// The device stopped working. Its tensors are gone; open it again.
    #[error("the device was lost: {0}")]
    DeviceLost(String),
    /// A driver or a kernel misbehaved.
    #[error("the device failed: {0}")]
    Device(String),
    /// Contents that are not what their format says.
    #[error("{0}")]
    Malformed(String),
    /// The operating system refused a read or a write.
    #[error("{0}")]
    Io(String),
    /// Any other error, met while handling a file.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What was wrong with it.
        cause: Box<Error>,
    },
}

impl Error {
    /// Names the file that this error is about, unless it already names one.
    pub fn in_file(self, path: impl Into<PathBuf>) -> Self {
        match self {
            Self::File { .. } => self,
            cause => Self::File { path: path.into(), cause: Box::new(cause) },
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

/// Returns the named [`Error`] variant, with a formatted message, unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $variant:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::$variant(format!($($message)+)));
        }
    };
}
