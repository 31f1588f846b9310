//! Where an allocator's settings come from, and reading and changing them.

use crate::arguments::{Versioned, read_versioned, required, text};
use crate::handles::pagequilt_allocator;
use crate::registry::{ask, with};
use crate::status::{Outcome, boundary, c_string, pagequilt_status};
use pagequilt_runtime::{Config, EnvConfig, Error, PytorchSettings};
use std::ffi::{c_char, c_void};

/// The settings to open an allocator with, from the weakest to the strongest. Any field may be null.
#[repr(C)]
#[derive(Debug, Default)]
pub struct pagequilt_open_options {
    /// The struct's sizeof.
    pub struct_size: usize,
    /// Settings that the environment's override.
    pub defaults: *const c_char,
    /// Settings on top of the environment's, read as pagequilt_reconfigure_as_pytorch reads them.
    pub pytorch_settings: *const c_char,
    /// Settings on top of all those.
    pub settings: *const c_char,
    /// Hears, during the call, of each setting in the environment that is ignored. Without it they
    /// go to standard error, once a process.
    pub warn: Option<unsafe extern "C" fn(context: *mut c_void, message: *const c_char)>,
    /// Passed to `warn`.
    pub context: *mut c_void,
}

// SAFETY: it is `repr(C)`, and its number and nullable pointers can have any value.
unsafe impl Versioned for pagequilt_open_options {
    const FIRST_SIZE: usize = 48;
}

impl pagequilt_open_options {
    /// `options` is null, or the caller's struct.
    pub(crate) unsafe fn read(options: *const Self) -> Outcome<Self> {
        if options.is_null() {
            return Ok(Self::default());
        }
        // SAFETY: the caller vouches for the struct.
        unsafe { read_versioned(options, "options") }
    }

    /// Each pointer is null, or what its description says.
    pub(crate) unsafe fn config(&self) -> Outcome<Config> {
        // SAFETY: the caller vouches for the C strings.
        let read = |field, name| unsafe { text(field, name) }.map(Option::unwrap_or_default);
        let defaults = read(self.defaults, "options->defaults")?;
        let pytorch = read(self.pytorch_settings, "options->pytorch_settings")?;
        let settings = read(self.settings, "settings")?;
        let environment = EnvConfig::over(defaults.parse().map_err(Error::from)?)?;
        match self.warn {
            Some(warn) => environment.warnings.iter().for_each(|warning| {
                // SAFETY: the caller gave this function for this context.
                unsafe { warn(self.context, c_string(warning).as_ptr()) }
            }),
            None => environment.print_warnings(),
        }
        let mut config = environment.config;
        for layer in [&PytorchSettings::read(pytorch).text(), settings] {
            config.apply(layer, |_| {}).map_err(Error::from)?;
        }
        Ok(config)
    }
}

/// `visit` is a function for `context`.
unsafe fn visit_config(
    config: &Config,
    visit: Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char)>,
    context: *mut c_void,
) -> Outcome {
    let visit = required(visit, "visit")?;
    config.for_each(|key, value| {
        // SAFETY: the caller vouches for the function, and both strings outlive the call.
        unsafe { visit(context, c_string(key).as_ptr(), c_string(value).as_ptr()) }
    });
    Ok(())
}

/// Calls `visit`, under no lock, with each setting in force: its key, and its value as the manual
/// spells it. Sizes are in bytes, and keys that are off are left out. "expandable_segments" is
/// "False" on a device that has no pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_visit_settings(
    allocator: pagequilt_allocator,
    visit: Option<
        unsafe extern "C" fn(context: *mut c_void, key: *const c_char, value: *const c_char),
    >,
    context: *mut c_void,
) -> pagequilt_status {
    boundary(|| {
        let config = ask(allocator, |allocator| Ok(allocator.config()))?;
        // SAFETY: the caller gave this function for this context.
        unsafe { visit_config(&config, visit, context) }
    })
}

/// pagequilt_visit_settings for what pagequilt_open_with would ask for. It loads no driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_resolve_settings(
    options: *const pagequilt_open_options,
    visit: Option<
        unsafe extern "C" fn(context: *mut c_void, key: *const c_char, value: *const c_char),
    >,
    context: *mut c_void,
) -> pagequilt_status {
    // SAFETY: the caller passes its struct, and gave this function for this context.
    boundary(|| unsafe {
        visit_config(&pagequilt_open_options::read(options)?.config()?, visit, context)
    })
}

/// Applies `settings` on top of those that the allocator was opened with, so "" undoes an earlier
/// call. These can change: `slack`, `roundup_power2_divisions`, `garbage_collection_threshold`,
/// `large_segment_size_mb`, `max_split_size_mb` and `max_non_split_rounding_mb`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_reconfigure(
    allocator: pagequilt_allocator,
    settings: *const c_char,
) -> pagequilt_status {
    with(allocator, |allocator| {
        // SAFETY: the caller passes a C string.
        let settings = required(unsafe { text(settings, "settings") }?, "settings")?;
        Ok(allocator.reconfigure(settings)?)
    })
}

/// pagequilt_reconfigure for text that was written for PyTorch: a number ends where PyTorch stops
/// reading it, as in "max_split_size_mb:512MB", and an unknown key is skipped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_reconfigure_as_pytorch(
    allocator: pagequilt_allocator,
    settings: *const c_char,
) -> pagequilt_status {
    with(allocator, |allocator| {
        // SAFETY: the caller passes a C string.
        let settings = required(unsafe { text(settings, "settings") }?, "settings")?;
        Ok(allocator.reconfigure(&PytorchSettings::read(settings).text())?)
    })
}
