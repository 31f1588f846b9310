use super::ShareError;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

/// Names an export and its exporter's socket. As text: 16 hexadecimal digits, `@`, and the path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(super) token: u64,
    pub(super) socket: String,
}

impl Ticket {
    /// Names the export to its exporter.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Where the exporter listens; empty if it has [no socket](super::Exporter::without_socket).
    pub fn socket(&self) -> &Path {
        self.socket.as_ref()
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}@{}", self.token, self.socket)
    }
}

impl FromStr for Ticket {
    type Err = ShareError;

    fn from_str(text: &str) -> Result<Self, ShareError> {
        let ticket = text.split_once('@').and_then(|(token, socket)| {
            Some(Self { token: u64::from_str_radix(token, 16).ok()?, socket: socket.to_owned() })
        });
        let exact = ticket.filter(|ticket| ticket.to_string() == text);
        exact.ok_or_else(|| ShareError::BadTicket(text.to_owned()))
    }
}
