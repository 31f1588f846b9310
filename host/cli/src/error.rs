use pagequilt::config::ConfigError;
use pagequilt_runtime::OpenError;
use std::io;
use std::path::Path;
use std::process::ExitCode;

/// Why a command did not succeed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{path}: {cause}")]
    Read { path: String, cause: pagequilt_files::Error },
    #[error("cannot write {path}: {cause}")]
    Write { path: String, cause: io::Error },
    #[error("{path} is named twice, so one use would overwrite the other")]
    SameFile { path: String },
    #[error("{path} is a trace, and --from-device is for snapshots")]
    NotASnapshot { path: String },
    #[error("{path} has nothing on device {device}; its devices are {devices:?}")]
    NoSuchHistory { path: String, device: usize, devices: Vec<usize> },
    #[error("--conf: {0}")]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Unsuitable(Box<OpenError>),
    #[error("cannot open {device}: {cause}")]
    Open { device: String, cause: Box<OpenError> },
    #[error("a GPU's driver is there, but failed: {0}; --device mock needs no GPU")]
    BrokenDriver(Box<OpenError>),
    #[error("cannot set up the allocator: {0}")]
    Setup(Box<pagequilt::Error>),
    #[error("cannot start a thread: {0}; check the limits `ulimit -v` and `ulimit -u`")]
    Thread(io::Error),
    #[error("{path}: {why}")]
    Stopped { path: String, why: String },
    #[error("{count} found; the first is {first}")]
    Violations { count: String, first: String },
    #[error("{0} failed")]
    Tests(String),
}

impl Error {
    pub(crate) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Write { path: path.display().to_string(), cause }
    }

    /// 1 if the run itself failed, and 2 if what the user gave was wrong.
    pub(crate) fn exit_code(&self) -> ExitCode {
        match self {
            Self::Setup(_) | Self::Stopped { .. } | Self::Violations { .. } | Self::Tests(_) => 1,
            _ => 2,
        }
        .into()
    }
}

impl From<pagequilt::Error> for Error {
    fn from(cause: pagequilt::Error) -> Self {
        Self::Setup(Box::new(cause))
    }
}

impl From<OpenError> for Error {
    fn from(cause: OpenError) -> Self {
        Self::Unsuitable(Box::new(cause))
    }
}
