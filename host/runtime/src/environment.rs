//! Settings from the environment.

use crate::{Config, OpenError, PytorchSettings};
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

const OWN_VARIABLE: &str = "PAGEQUILT_CONF";

/// In PyTorch's order: it reads only the first that is set.
const PYTORCH_VARIABLES: [&str; 3] =
    ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];

/// What the environment asks for.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EnvConfig {
    /// The defaults, with the variable's settings applied.
    pub config: Config,
    /// The variable that was read, if any is set.
    pub variable: Option<&'static str>,
    /// PyTorch's keys in it that are accepted, but have no effect here.
    pub no_effect: Vec<String>,
    /// For the user: unknown keys in PyTorch's variable, or what `PAGEQUILT_CONF` hides of it.
    pub warnings: Vec<String>,
}

/// Reads `PAGEQUILT_CONF`, or else the first of `PYTORCH_CUDA_ALLOC_CONF`,
/// `PYTORCH_HIP_ALLOC_CONF` and `PYTORCH_ALLOC_CONF` that is set. Those three are read
/// [as PyTorch reads them](PytorchSettings).
///
/// ```
/// let mut config = pagequilt_runtime::config_from_env()?.config;
/// config.quantum = 256; // The program's own choice, on top of the user's.
/// # Ok::<(), pagequilt_runtime::OpenError>(())
/// ```
pub fn config_from_env() -> Result<EnvConfig, OpenError> {
    EnvConfig::over(Config::default())
}

impl EnvConfig {
    /// [`config_from_env`], with defaults of the program's own under the user's settings.
    pub fn over(defaults: Config) -> Result<Self, OpenError> {
        let read = |variable| Some(std::env::var_os(variable)?.to_string_lossy().into_owned());
        let pytorch = PYTORCH_VARIABLES
            .into_iter()
            .find_map(|variable| Some((variable, PytorchSettings::read(&read(variable)?))));
        let mut found = Self { config: defaults, ..Self::default() };
        if let Some(text) = read(OWN_VARIABLE) {
            found.apply(OWN_VARIABLE, &text)?;
            if let Some((variable, hidden)) = pytorch {
                found.warn_of_hidden(variable, &hidden);
            }
        } else if let Some((variable, settings)) = pytorch {
            found.apply(variable, &settings.text())?;
            found.warnings.extend(settings.unknown_keys.iter().map(|key| {
                format!(
                    "{variable}: ignoring `{}`, which pagequilt does not know",
                    key.escape_debug()
                )
            }));
        }
        Ok(found)
    }

    /// Writes the [warnings](Self::warnings) to standard error, unless this process has done so.
    pub fn print_warnings(&self) {
        static PRINTED: AtomicBool = AtomicBool::new(false);
        if !self.warnings.is_empty() && !PRINTED.swap(true, Ordering::Relaxed) {
            for warning in &self.warnings {
                // A closed standard error is no reason to stop.
                let _ = writeln!(std::io::stderr(), "pagequilt: warning: {warning}");
            }
        }
    }

    fn apply(&mut self, variable: &'static str, text: &str) -> Result<(), OpenError> {
        self.variable = Some(variable);
        (self.config)
            .apply(text, |key| self.no_effect.push(key.to_owned()))
            .map_err(|error| OpenError::Environment { variable, error })
    }

    /// Names only the items that would have changed something.
    fn warn_of_hidden(&mut self, variable: &str, hidden: &PytorchSettings) {
        let matters = |item: &&String| {
            let mut changed = self.config.clone();
            changed.apply(item, |_| {}).is_err() || changed != self.config
        };
        let ignored: Vec<_> = hidden.items.iter().filter(matters).map(String::as_str).collect();
        if !ignored.is_empty() {
            self.warnings.push(format!(
                "{OWN_VARIABLE} is set, so `{}` in {variable} is ignored: add it to {OWN_VARIABLE}",
                ignored.join(",").escape_debug()
            ));
        }
    }
}
