//! The crate's one error type.

use std::fmt::{self, Display};
use std::path::Path;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is out of range or does not fit the model.
    Config,
    /// Training or evaluation data cannot be used.
    Data,
    /// A model's files are missing, damaged or of an unsupported kind.
    Model,
    /// An adapter's files are missing, damaged or made for another model.
    Adapter,
    /// An adapter fits the model's shapes, but was trained on other weights or with other maths.
    OtherBase,
    /// The hub refused a request or could not be reached.
    Hub,
    /// A loss, gradient or weight became NaN or infinite.
    NonFinite,
    /// A run was [asked to stop](crate::train::Trainer::stop_on).
    Interrupted,
    /// A [reward](crate::reward) could not be given.
    Reward,
    /// The operating system refused to read or write a file.
    Io,
    /// A candle operation failed.
    Tensor,
    /// The memory of a CUDA device has run out.
    OutOfMemory,
    /// None of these, for a failure in your own model or event handler.
    Other,
}

/// A failure, with a message that says where it is and what caused it.
///
/// A message names an option by a call of its setter, as in `.skip_bad_rows(true)`.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Inner>);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Inner {
    kind: ErrorKind,
    message: String,
    /// The causes that the message does not include.
    source: Option<Error>,
}

impl Error {
    /// Makes an error, for instance in your own [`Model`](crate::train::Model).
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner { kind, message: message.into(), source: None }))
    }

    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For `map_err`: "cannot `action` `path`", with the system's reason.
    pub(crate) fn io(action: &str, path: &Path) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::from(cause).at(format_args!("cannot {action} {}", path.display()))
    }

    /// Puts the place of the fault in front of the message.
    pub(crate) fn at(mut self, place: impl Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    /// Adds to the end of the message.
    pub(crate) fn followed_by(mut self, more: impl Display) -> Self {
        self.0.message += &more.to_string();
        self
    }

    fn from_cause(kind: ErrorKind, cause: &dyn std::error::Error) -> Self {
        let source = cause.source().map(|source| Self::from_cause(kind, source));
        Self(Box::new(Inner { kind, message: cause.to_string(), source }))
    }
}

// `main` and `unwrap` print this form, so it has to be readable too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl Error {
    pub(crate) fn of_candle(cause: &candle_core::Error) -> Self {
        match out_of_memory(cause) {
            Some(code) => Self::from_cause(ErrorKind::OutOfMemory, code),
            None => Self::from_cause(ErrorKind::Tensor, cause),
        }
    }
}

/// What the driver or cuBLAS has returned, if its code says that the memory has run out.
fn out_of_memory(cause: &candle_core::Error) -> Option<&dyn std::error::Error> {
    use candle_core::Error::{Context, Cuda, WithBacktrace, WithPath};
    let cause = match cause {
        Context { inner, .. } | WithBacktrace { inner, .. } | WithPath { inner, .. } => {
            return out_of_memory(inner);
        }
        Cuda(cause) => &**cause,
        _ => return None,
    };
    let is_full =
        cause.downcast_ref().is_some_and(|own: &Error| own.kind() == ErrorKind::OutOfMemory);
    #[cfg(feature = "cuda")]
    let is_full = {
        use candle_core::cuda::CudaError;
        use candle_core::cuda::cudarc::cublas::sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED;
        use candle_core::cuda::cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        match cause.downcast_ref() {
            Some(CudaError::Cuda(code) | CudaError::Load { cuda: code, .. }) => {
                code.0 == CUDA_ERROR_OUT_OF_MEMORY
            }
            Some(CudaError::Cublas(code)) => code.0 == CUBLAS_STATUS_ALLOC_FAILED,
            _ => is_full,
        }
    };
    is_full.then_some(cause)
}

impl From<candle_core::Error> for Error {
    fn from(cause: candle_core::Error) -> Self {
        Self::of_candle(&cause)
    }
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::from_cause(ErrorKind::Io, &cause)
    }
}

/// So that this crate's layers can be called in candle's `Module::forward`.
impl From<Error> for candle_core::Error {
    fn from(fault: Error) -> Self {
        // Only this variant of candle's error gives its cause back, and with it the kind.
        if fault.kind() == ErrorKind::OutOfMemory {
            Self::Cuda(fault.into())
        } else {
            Self::wrap(fault)
        }
    }
}

/// What `work` returns, unless it panics, as other crates' readers do on some damaged files.
pub(crate) fn unless_it_panics<T>(work: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).ok()
}

/// An [`Error`] of the named kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an error unless the condition holds. A comparison with NaN does not hold.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
