use pagequilt::hal::DriverError;

/// Why a device could not be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The vendor's library is not installed, or does not load.
    #[error("cannot load {library}: {cause}")]
    NoLibrary {
        /// The library's name or path.
        library: String,
        /// What the system's loader said.
        cause: String,
    },
    /// The library lacks a function that is needed.
    #[error("{library} has no symbol {symbol}; the driver may be too old")]
    MissingSymbol {
        /// The library's name or path.
        library: String,
        /// The function.
        symbol: &'static str,
    },
    /// The library is older than any that is supported.
    #[error("{vendor} {}.{} is too old: {}.{} or later is needed", found.0, found.1, needed.0, needed.1)]
    TooOld {
        /// Such as `"CUDA"`.
        vendor: &'static str,
        /// The installed version, major and minor.
        found: (u32, u32),
        /// The oldest supported version.
        needed: (u32, u32),
    },
    /// The library works, but has no device with this number.
    #[error("no {vendor} device {ordinal}: the driver found {count}")]
    NoDevice {
        /// Such as `"CUDA"`.
        vendor: &'static str,
        /// The device that was asked for.
        ordinal: usize,
        /// How many there are.
        count: usize,
    },
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
}

impl OpenError {
    /// [`NoLibrary`](Self::NoLibrary), from a loader's error. The system's own words are taken from
    /// its source, if it has one.
    pub fn no_library(library: impl Into<String>, error: &dyn std::error::Error) -> Self {
        let cause = error.source().unwrap_or(error).to_string();
        Self::NoLibrary { library: library.into(), cause }
    }

    /// Whether the machine simply lacks the driver, or has no device for it. If not, a driver is
    /// there and something is wrong with it, which its user should hear of.
    ///
    /// ```
    /// use pagequilt_hal_support::OpenError;
    ///
    /// let symbol = "cuMemCreate";
    /// assert!(!OpenError::MissingSymbol { library: "libcuda.so".into(), symbol }.is_absence());
    /// assert!(OpenError::NoDevice { vendor: "CUDA", ordinal: 0, count: 0 }.is_absence());
    /// ```
    pub fn is_absence(&self) -> bool {
        match self {
            Self::NoLibrary { library, cause } => {
                library.split(" or ").any(|name| says_not_found(cause, name))
            }
            Self::NoDevice { count, .. } => *count == 0,
            _ => false,
        }
    }
}

/// Whether a loader's message says that this very file was not found, and not one that it needs.
/// Only Linux's loaders tell the two apart.
fn says_not_found(message: &str, name: &str) -> bool {
    const NO_SUCH_FILE: i32 = 2;
    // The loader and this text follow the same locale.
    let system = std::io::Error::from_raw_os_error(NO_SUCH_FILE).to_string();
    let (not_found, _) = system.split_once(" (os error").unwrap_or((&system, ""));
    !cfg!(target_os = "linux")
        || message.contains(&format!("{name}: ")) && message.ends_with(not_found)
}

/// Loads the first of a library's `names` that loads. If none does, the error is that of a file
/// that is there and broken, if there is one.
pub fn load_first<'a, T>(
    names: &[&'a str],
    mut load: impl FnMut(&'a str) -> Result<T, OpenError>,
) -> Result<T, OpenError> {
    let (mut broken, mut last_cause) = (None, String::new());
    for name in names {
        match load(name) {
            Err(error @ OpenError::NoLibrary { .. }) if !error.is_absence() => {
                broken.get_or_insert(error);
            }
            Err(OpenError::NoLibrary { cause, .. }) => last_cause = cause,
            loaded => return loaded,
        }
    }
    Err(broken.unwrap_or(OpenError::NoLibrary { library: names.join(" or "), cause: last_cause }))
}

/// `ordinal` as the device traits spell it, if it is one of the `count` devices and below 64.
pub fn check_ordinal(vendor: &'static str, ordinal: usize, count: usize) -> Result<u8, OpenError> {
    match u8::try_from(ordinal) {
        Ok(small) if ordinal < count.min(64) => Ok(small),
        _ => Err(OpenError::NoDevice { vendor, ordinal, count }),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn failure(library: &str, cause: &str) -> Result<(), OpenError> {
        Err(OpenError::NoLibrary { library: library.into(), cause: cause.into() })
    }

    #[test]
    fn a_library_whose_own_dependency_is_missing_is_broken_and_not_absent() {
        let lacks =
            |file| format!("{file}: cannot open shared object file: No such file or directory");
        let absent = load_first(&["a.so", "a.so.1"], |name| failure(name, &lacks(name)));
        assert_eq!(absent, failure("a.so or a.so.1", &lacks("a.so.1")));
        assert!(absent.unwrap_err().is_absence());

        let only_the_first = |name| lacks(if name == "a.so" { "needed.so" } else { name });
        let broken = load_first(&["a.so", "a.so.1"], |name| failure(name, &only_the_first(name)));
        assert_eq!(broken, failure("a.so", &lacks("needed.so")));
        assert!(!broken.unwrap_err().is_absence());
    }
}
