//! `pagequilt doctor`: what this machine has, and whether it works.

mod describe;
mod timing;

use crate::Error;
use crate::args::{self, Lag};
use crate::device;
use crate::settings::Settings;
use crate::text::{count, print, table};
use pagequilt_conformance::{Outcome, Suite};
use pagequilt_runtime::{Device, DeviceChoice};
use pagequilt_runtime::{cuda::CudaDevice, hip::HipDevice};
use std::env::consts::{ARCH, OS};
use std::sync::Arc;

pub(crate) fn command(args: &args::Doctor) -> Result<(), Error> {
    let settings = Settings::load(&args.settings.conf)?;
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    print(format!("pagequilt {} on {ARCH} {OS} {kernel}", env!("CARGO_PKG_VERSION")).trim_end())?;
    if !settings.text.is_empty() {
        print(&format!("settings: {}", settings.text))?;
    }
    let (choices, mut failures) = match args.device {
        DeviceChoice::Auto => survey(args.test)?,
        one => (vec![one], 0),
    };
    for choice in choices {
        let device = match device::open(choice, Lag::Idle, 0) {
            Ok(device) => device,
            // One broken card does not hide the others.
            Err(error) if args.device == DeviceChoice::Auto => {
                print(&format!("\n{error}"))?;
                failures += usize::from(args.test);
                continue;
            }
            Err(error) => return Err(error),
        };
        print(&format!(
            "\n{}\n{}",
            device::name(&device),
            describe::device(&device, &settings.config)
        ))?;
        if args.test {
            failures += time_calls(&device)? + run_suite(&device)?;
        }
    }
    if failures == 0 { Ok(()) } else { Err(Error::Tests(count(failures, "test"))) }
}

/// Prints each vendor's driver, and gives the devices to look at and the number of failures.
fn survey(test: bool) -> Result<(Vec<DeviceChoice>, usize), Error> {
    let mut choices = Vec::new();
    let vendors = [
        (
            "CUDA",
            CudaDevice::driver_version(),
            CudaDevice::count(),
            DeviceChoice::Cuda as fn(_) -> _,
        ),
        ("HIP", HipDevice::driver_version(), HipDevice::count(), DeviceChoice::Hip),
    ];
    let mut is_broken = false;
    for (vendor, version, devices, choice) in vendors {
        is_broken |= devices.as_ref().is_err_and(|error| !error.is_absence());
        let state = match (version, devices) {
            (Ok((major, minor)), Ok(devices)) => {
                choices.extend((0..devices).map(choice));
                format!("version {major}.{minor}, {}", count(devices, "device"))
            }
            (Ok((major, minor)), Err(error)) => format!("version {major}.{minor}, but {error}"),
            (Err(error), _) => error.to_string(),
        };
        print(&format!("{vendor} driver: {state}"))?;
    }
    if choices.is_empty() {
        let (finding, advice) = match is_broken {
            true => ("A driver is there, but does not work.", "replay works with --device mock."),
            false => ("No GPU was found.", "replay and compare work on the mock."),
        };
        let rest = if test { "What follows tests the mock, and no hardware." } else { advice };
        print(&format!("\n{finding} {rest}"))?;
        let failures = usize::from(test && is_broken);
        return Ok((Vec::from_iter(test.then_some(DeviceChoice::Mock)), failures));
    }
    Ok((choices, 0))
}

/// Gives the number of failures.
fn time_calls(device: &Device) -> Result<usize, Error> {
    match timing::measure(device) {
        Ok(times) => {
            let row = |(call, time): (&str, std::time::Duration)| {
                [call.to_owned(), format!("{:.2} µs", time.as_secs_f64() * 1e6)]
            };
            let rows: Vec<_> = times.into_iter().map(row).collect();
            print(&format!("\nMedian time of a driver call, on 2 MiB:\n{}", table(&rows, 1)))
                .map(|()| 0)
        }
        Err(error) => print(&format!("\nTiming the driver's calls FAILED: {error}")).map(|()| 1),
    }
}

/// Gives the number of failures. Each case is printed as it ends, in case the next one hangs.
fn run_suite(device: &Device) -> Result<usize, Error> {
    print("\nConformance:")?;
    let (mut passed, mut skipped, mut failed) = (0, 0, 0);
    for (case, outcome) in Suite::new(Arc::new(device.clone())).run_all() {
        print(&format!("  {}: {outcome}", case.name()))?;
        *match outcome {
            Outcome::Passed => &mut passed,
            Outcome::Skipped(_) => &mut skipped,
            Outcome::Failed(_) => &mut failed,
        } += 1;
    }
    print(&format!(
        "{}: {passed} passed, {skipped} skipped, {failed} failed",
        device::label(device)
    ))?;
    Ok(failed)
}
