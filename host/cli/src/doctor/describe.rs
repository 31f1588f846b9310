//! What a device can do, and what the allocator would do with it.

use crate::text::table;
use pagequilt::config::Backing;
use pagequilt::hal::{Device, Quirks};
use pagequilt::{Bytes, Config, Feature};

const QUIRKS: [(Quirks, &str); 5] = [
    (Quirks::NO_DOUBLE_MAP, "a page cannot be mapped twice, so only finished pages move"),
    (Quirks::UNRELIABLE_MAP, "a failed map can report success"),
    (Quirks::MAP_STALLS, "map and unmap wait for the default stream"),
    (Quirks::RELEASE_NEEDS_UNRESERVE, "memory returns only when its addresses are freed"),
    (Quirks::RELEASE_LEAKS, "a released page's memory never returns"),
];

pub(super) fn device(device: &dyn Device, config: &Config) -> String {
    let free = device
        .free_bytes()
        .map_or_else(|error| error.to_string(), |free| format!("{} free", Bytes(free)));
    let mut rows = vec![["memory".to_owned(), format!("{}, {free}", Bytes(device.total_bytes()))]];
    let pages = device
        .virtual_memory()
        .map(|memory| format!("yes, in pages from {}", Bytes(memory.granularity())));
    rows.push([Feature::VirtualMemory.to_string(), pages.unwrap_or_else(|| "no".to_owned())]);
    let peers = device.virtual_memory().and_then(|memory| memory.reachable_peers().ok());
    let capabilities = [
        (Feature::PlainMemory, device.plain_memory().is_some()),
        (Feature::OrderedMemory, device.ordered_memory().is_some()),
        (Feature::Transfer, device.transfer().is_some()),
        (Feature::HostMemory, device.host_memory().is_some()),
        (Feature::Graphs, device.graphs().is_some()),
        (Feature::Sharing, device.sharing().is_some()),
        (Feature::Signals, device.signals().is_some()),
        (Feature::PeerAccess, peers.is_some_and(|peers| peers.0 != 0)),
    ];
    let answer = |has| if has { "yes" } else { "no" }.to_owned();
    rows.extend(capabilities.map(|(feature, has)| [feature.to_string(), answer(has)]));
    rows.push(["checks for --verify".to_owned(), answer(device.probe().is_some())]);
    let quirks = QUIRKS.into_iter().filter(|&(quirk, _)| device.quirks().contains(quirk));
    rows.extend(quirks.map(|(_, meaning)| ["quirk".to_owned(), meaning.to_owned()]));
    rows.push(["backing".to_owned(), backing(device, config).to_owned()]);
    table(&rows, 2)
}

fn backing(device: &dyn Device, config: &Config) -> &'static str {
    match config.backing {
        _ if config.guard && device.virtual_memory().is_none() => {
            "none: guard mode needs virtual memory"
        }
        _ if config.guard => "pages for each block alone, since the settings have guard:True",
        Backing::Ordered if device.ordered_memory().is_some() => {
            "ordered, since the settings name that backend"
        }
        Backing::Ordered => {
            "none: the settings ask for stream-ordered allocation, which the device lacks"
        }
        Backing::Plain => "plain, since the settings have expandable_segments:False",
        _ if device.virtual_memory().is_some() => "paged, since the device has virtual memory",
        _ => "plain, since the device has no virtual memory",
    }
}
