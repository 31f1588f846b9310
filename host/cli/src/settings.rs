//! The settings in force, and a config string that gives them.

use crate::Error;
use crate::text::{tame, warn};
use pagequilt::Config;
use pagequilt_runtime::{PytorchSettings, config_from_env};

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) config: Config,
    /// Every string that was applied, in order, without spaces or quotes.
    pub(crate) text: String,
}

impl Settings {
    /// The environment's, with each `--conf` on top. Warns of all that is ignored.
    pub(crate) fn load(confs: &[String]) -> Result<Self, Error> {
        let environment = config_from_env()?;
        environment.warnings.iter().for_each(warn);
        let mut settings = Self { config: environment.config, text: String::new() };
        let report =
            |origin: &str, key: &str| warn(format!("{origin}: `{}` has no effect", tame(key)));
        if let Some(variable) = environment.variable {
            environment.no_effect.iter().for_each(|key| report(variable, key));
            let text = std::env::var_os(variable).unwrap_or_default();
            let text = text.to_string_lossy();
            // The string must be good for PAGEQUILT_CONF, which takes less than PyTorch's variables.
            match variable {
                "PAGEQUILT_CONF" => settings.append(&text),
                _ => settings.append(&PytorchSettings::read(&text).text()),
            }
        }
        for conf in confs {
            settings.config.apply(conf, |key| report("--conf", key))?;
            settings.append(conf);
        }
        Ok(settings)
    }

    /// These settings, with `conf` on top.
    pub(crate) fn with(&self, conf: &str) -> Result<Self, Error> {
        let mut settings = self.clone();
        settings.config.apply(conf, |_| {})?;
        settings.append(conf);
        Ok(settings)
    }

    fn append(&mut self, conf: &str) {
        let bare = conf.replace(|c: char| !c.is_ascii_graphic() || "\"'`".contains(c), "");
        let items = [self.text.as_str()].into_iter().chain(bare.split(','));
        self.text = items.filter(|item| !item.is_empty()).collect::<Vec<_>>().join(",");
    }
}
