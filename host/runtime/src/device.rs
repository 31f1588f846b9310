//! Choosing and opening a device.

use crate::{OpenError, hal};
use pagequilt_hal_cuda::CudaDevice;
use pagequilt_hal_hip::HipDevice;
use pagequilt_hal_mock::{MockDevice, Profile};
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

/// Which device to open. As text: `auto`, `mock`, `cuda[:N]` or `hip[:N]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first NVIDIA GPU, else the first AMD one, else the mock.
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

/// An open device. It implements [`hal::Device`], and a clone is the same device.
#[derive(Clone)]
#[non_exhaustive]
pub enum Device {
    /// The simulated device.
    Mock(MockDevice),
    /// An NVIDIA GPU.
    Cuda(Arc<CudaDevice>),
    /// An AMD GPU.
    Hip(Arc<HipDevice>),
    /// A device with a HAL of the program's own.
    Other(Arc<dyn hal::Device + Send + Sync>),
}

impl Device {
    /// Opens a device. [`DeviceChoice::Auto`] cannot fail; see what it gave by printing it.
    pub fn open(choice: DeviceChoice) -> Result<Self, OpenError> {
        Ok(match choice {
            DeviceChoice::Auto => Self::open(DeviceChoice::Cuda(0))
                .or_else(|_| Self::open(DeviceChoice::Hip(0)))
                .or_else(|_| Self::open(DeviceChoice::Mock))?,
            DeviceChoice::Mock => MockDevice::new(Profile::Cuda).into(),
            DeviceChoice::Cuda(ordinal) => CudaDevice::open(ordinal)?.into(),
            DeviceChoice::Hip(ordinal) => HipDevice::open(ordinal)?.into(),
        })
    }

    /// The most physical memory that it has held, by its own books and not an allocator's.
    pub fn peak_held_bytes(&self) -> Option<u64> {
        match self {
            Self::Mock(device) => Some(device.peak_reserved_bytes()),
            Self::Cuda(device) => Some(device.peak_held_bytes()),
            Self::Hip(device) => Some(device.peak_held_bytes()),
            Self::Other(_) => None,
        }
    }
}

impl Deref for Device {
    type Target = dyn hal::Device + Send + Sync;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Mock(device) => device,
            Self::Cuda(device) => &**device,
            Self::Hip(device) => &**device,
            Self::Other(device) => &**device,
        }
    }
}

impl From<MockDevice> for Device {
    fn from(device: MockDevice) -> Self {
        Self::Mock(device)
    }
}

impl From<CudaDevice> for Device {
    fn from(device: CudaDevice) -> Self {
        Self::Cuda(Arc::new(device))
    }
}

impl From<HipDevice> for Device {
    fn from(device: HipDevice) -> Self {
        Self::Hip(Arc::new(device))
    }
}

/// As `mock` or `cuda:0 (NVIDIA H100)`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mock(_) => f.write_str("mock"),
            Self::Cuda(device) => write!(f, "cuda:{} ({})", self.ordinal(), device.name()),
            Self::Hip(device) => write!(f, "hip:{} ({})", self.ordinal(), device.name()),
            Self::Other(_) => write!(f, "device {}", self.ordinal()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
