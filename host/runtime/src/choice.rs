//! Naming a device.

use crate::OpenError;
use std::fmt;
use std::str::FromStr;

/// Which device to open. As text: `auto`, `mock`, `cuda[:N]` or `hip[:N]`.
///
/// ```
/// use pagequilt_runtime::DeviceChoice;
///
/// assert_eq!("cuda".parse(), Ok(DeviceChoice::Cuda(0)));
/// assert_eq!(DeviceChoice::Hip(1).to_string(), "hip:1");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first NVIDIA GPU, else the first AMD one. The mock, if there is no driver or no GPU.
    #[default]
    Auto,
    /// A simulated 80 GiB device.
    Mock,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
    /// The AMD GPU with this number.
    Hip(usize),
}

impl FromStr for DeviceChoice {
    type Err = OpenError;

    fn from_str(text: &str) -> Result<Self, OpenError> {
        let lower = text.trim().to_ascii_lowercase();
        let (name, number) = lower.split_once(':').unwrap_or((&lower, "0"));
        match (name, number.parse()) {
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            ("hip", Ok(ordinal)) => Ok(Self::Hip(ordinal)),
            _ if lower == "auto" => Ok(Self::Auto),
            _ if lower == "mock" => Ok(Self::Mock),
            _ => Err(OpenError::BadChoice(text.to_owned())),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Mock => f.write_str("mock"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Hip(ordinal) => write!(f, "hip:{ordinal}"),
        }
    }
}
