//! A record of every address and driver call of a program, to compare two runs by.

use pagequilt::Address;
use pagequilt_hal_mock::{Call, MockDevice};
use std::cell::RefCell;
use std::collections::BTreeMap;

/// One thing that the device or the program saw.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Entry {
    /// The operation with this index begins.
    Op(usize),
    /// A driver call, the program's own included.
    Call(Call),
    /// A block of this size was handed out.
    Block(Address, u64),
    /// What the device holds after an operation.
    Holds {
        /// Its memory.
        bytes: u64,
        /// Its reserved addresses.
        address_bytes: u64,
        /// Each mapping, with its page. Pages are numbered as they first appear.
        pages: Vec<(Address, u64)>,
    },
}

impl Entry {
    pub(crate) fn holdings_of(device: &MockDevice) -> Self {
        let books = device.books();
        Self::Holds {
            bytes: books.reserved_bytes,
            address_bytes: books.address_space_bytes,
            pages: device.mappings().iter().map(|mapping| (mapping.at, mapping.page.0)).collect(),
        }
    }
}

thread_local! {
    static JOURNAL: RefCell<Option<Vec<Entry>>> = const { RefCell::new(None) };
}

/// Makes the entry only while a journal is being kept.
pub(crate) fn note(entry: impl FnOnce() -> Entry) {
    JOURNAL.with_borrow_mut(|journal| {
        if let Some(journal) = journal {
            journal.push(entry());
        }
    });
}

pub(crate) fn keep(run: impl FnOnce()) -> Vec<Entry> {
    JOURNAL.set(Some(Vec::new()));
    run();
    let mut journal = JOURNAL.take().unwrap_or_default();
    // No two devices use the same handles.
    let mut numbers = BTreeMap::new();
    for entry in &mut journal {
        if let Entry::Holds { pages, .. } = entry {
            for (_, page) in pages {
                let next = numbers.len() as u64;
                *page = *numbers.entry(*page).or_insert(next);
            }
        }
    }
    journal
}
