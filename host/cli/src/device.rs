//! The device that a command runs on, and its own account of what happened there.

use crate::Error;
use crate::args::Lag;
use pagequilt::{Bytes, GIB};
use pagequilt_runtime::mock::{self, MockDevice, Profile};
use pagequilt_runtime::{Device, DeviceChoice};

/// That of the most common large GPU.
const MOCK_BYTES: u64 = 80 * GIB;

/// A mock has at least `mock_bytes`, and its streams lag as `lag` says.
pub(crate) fn open(choice: DeviceChoice, lag: Lag, mock_bytes: u64) -> Result<Device, Error> {
    match Device::open(choice) {
        Ok(Device::Mock(_)) => Ok(mock(lag, mock_bytes)),
        Ok(gpu) => Ok(gpu),
        Err(cause) if choice == DeviceChoice::Auto => Err(Error::BrokenDriver(Box::new(cause))),
        Err(cause) => Err(Error::Open { device: choice.to_string(), cause: Box::new(cause) }),
    }
}

pub(crate) fn mock(lag: Lag, least_bytes: u64) -> Device {
    let lag = if lag == Lag::Step { mock::Lag::Manual } else { mock::Lag::Idle };
    let settings = MockDevice::builder(Profile::Cuda).lag(lag);
    settings.total_bytes(least_bytes.max(MOCK_BYTES)).build().into()
}

pub(crate) fn is_mock(device: &Device) -> bool {
    matches!(device, Device::Mock(_))
}

/// As `--device` spells it.
pub(crate) fn label(device: &Device) -> String {
    device.to_string().split(' ').next().unwrap_or_default().to_owned()
}

/// For people.
pub(crate) fn name(device: &Device) -> String {
    if is_mock(device) {
        format!("mock (a simulated GPU of {})", Bytes(device.total_bytes()))
    } else {
        device.to_string()
    }
}

/// What the device has to complain of, once the allocator has been dropped.
pub(crate) fn violations(device: &Device, verified: bool) -> Vec<String> {
    if let Device::Mock(mock) = device {
        return mock.verdict().iter().map(ToString::to_string).collect();
    }
    let contents = match device.probe().filter(|_| verified).map(|probe| probe.mismatches()) {
        None | Some(Ok(0)) => None,
        Some(Ok(_)) => Some("a block did not hold what was written to it".to_owned()),
        Some(Err(error)) => Some(format!("the checks did not finish: {error}")),
    };
    // What the driver's pool caches is no leak.
    let pooled = device.ordered_memory().and_then(|pool| pool.usage().ok()).unwrap_or_default();
    let leaked = device.held_bytes().unwrap_or(0).saturating_sub(pooled.reserved_bytes);
    let leak = (leaked > 0).then(|| format!("{} was never given back", Bytes(leaked)));
    contents.into_iter().chain(leak).collect()
}
