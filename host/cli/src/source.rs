//! The job to replay, from a trace or a snapshot.

use crate::Error;
use crate::progress::Progress;
use crate::recorded::Recorded;
use crate::text::tame;
use pagequilt_files::snapshot::PrivatePool;
use pagequilt_files::{Input, MAX_FILE_BYTES, Trace};
use std::fs::File;
use std::path::Path;

pub(crate) struct Source {
    pub(crate) name: String,
    content: Content,
}

enum Content {
    Trace(Trace),
    Snapshot(Box<Recorded>),
}

impl Source {
    /// `-` is standard input. `device` picks one of a snapshot's.
    pub(crate) fn load(path: &Path, device: Option<usize>) -> Result<Self, Error> {
        let name = tame(&path.display().to_string());
        let unreadable = |cause| Error::Read { path: name.clone(), cause };
        let content = match (read(path).map_err(unreadable)?, device) {
            (Input::Trace(trace), None) => Content::Trace(trace),
            (Input::Trace(_), Some(_)) => return Err(Error::NotASnapshot { path: name }),
            (Input::Snapshot(snapshot), device) => {
                let devices = snapshot.devices();
                if let Some(device) = device.filter(|device| !devices.contains(device)) {
                    return Err(Error::NoSuchHistory { path: name, device, devices });
                }
                let device = device.unwrap_or_else(|| snapshot.busiest_device());
                Content::Snapshot(Box::new(Recorded::new(&snapshot, device).map_err(unreadable)?))
            }
            _ => return Err(unreadable(pagequilt_files::Error::Unrecognised)),
        };
        Ok(Self { name, content })
    }

    pub(crate) fn trace(&self) -> &Trace {
        match &self.content {
            Content::Trace(trace) => trace,
            Content::Snapshot(recorded) => &recorded.job.trace,
        }
    }

    pub(crate) fn recorded(&self) -> Option<&Recorded> {
        match &self.content {
            Content::Trace(_) => None,
            Content::Snapshot(recorded) => Some(recorded),
        }
    }

    pub(crate) fn pools(&self) -> &[PrivatePool] {
        self.recorded().map_or(&[], |recorded| &recorded.job.pools)
    }

    /// Whether the trace's peak is the job's, so that ratios and limits mean something.
    pub(crate) fn shows_peak(&self) -> bool {
        self.recorded().is_none_or(|recorded| recorded.job.gap.is_none())
    }

    /// What the user must know to read the figures rightly.
    pub(crate) fn notes(&self) -> Vec<String> {
        self.recorded().map(Recorded::notes).unwrap_or_default()
    }

    /// Where the event at `index` is in the file.
    pub(crate) fn place(&self, index: usize) -> String {
        match self.trace().line(index) {
            Some(line) => format!("line {line}"),
            None => format!("event {}", index + 1),
        }
    }
}

fn read(path: &Path) -> Result<Input, pagequilt_files::Error> {
    if path == Path::new("-") {
        return pagequilt_files::read(std::io::stdin().lock());
    }
    let file = File::open(path)?;
    match file.metadata()?.len() {
        bytes @ ..=MAX_FILE_BYTES => {
            pagequilt_files::read(Progress::new("reading", bytes).of(file))
        }
        _ => Err(pagequilt_files::Error::TooLarge),
    }
}
