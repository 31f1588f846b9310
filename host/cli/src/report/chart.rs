//! Requested and reserved bytes over the events of the job.

use super::legend;
use crate::source::Source;
use maud::{Markup, html};
use pagequilt::Bytes;
use pagequilt_files::Trace;
use pagequilt_files::trace::Event;

const WIDTH: usize = 960;
const HEIGHT: f64 = 280.0;
const LEFT: f64 = 84.0;
const TOP: f64 = 20.0;
/// One a pixel.
const COLUMNS: usize = 866;

/// `reserved` holds our samples: how many events had passed, and the bytes held then.
pub(super) fn render(source: &Source, reserved: &[(usize, u64)]) -> Markup {
    let trace = source.trace();
    let events = trace.events().len();
    let columns = events.clamp(1, COLUMNS);
    let requested = highest(requested(trace), events, columns);
    // A sample covers the events up to it, and PyTorch's figures the events from theirs on.
    let starts = [0].into_iter().chain(reserved.iter().map(|&(passed, _)| passed));
    let mut ours = highest(starts.zip(reserved.iter().map(|&(_, bytes)| bytes)), events, columns);
    let reached = reserved.last().map_or(0, |&(passed, _)| passed);
    ours.truncate((reached * columns).div_ceil(events.max(1)));
    let theirs =
        source.recorded().map(|r| highest(r.job.reserved.iter().copied(), events, columns));

    let most = requested.iter().chain(&ours).chain(theirs.iter().flatten()).max().copied();
    let most = most.unwrap_or(0).max(1);
    let tick = most.div_ceil(6).next_power_of_two();
    let top = most.div_ceil(tick) as f64 * tick as f64;
    let x = |part: usize, whole: usize| LEFT + (part * COLUMNS) as f64 / whole.max(1) as f64;
    let y = |bytes: u64| TOP + HEIGHT * (1.0 - bytes as f64 / top);
    let steps = |values: &[u64]| -> String {
        let step = |(column, &bytes)| {
            let (from, to, y) = (x(column, columns), x(column + 1, columns), y(bytes));
            format!("{from:.1},{y:.1} {to:.1},{y:.1} ")
        };
        values.iter().enumerate().map(step).collect()
    };
    let (right, bottom, peak) = (x(1, 1), y(0), x(trace.peak_events(), events));

    let mut keys = vec![("used", "requested"), ("ours", "reserved by pagequilt")];
    keys.extend(theirs.is_some().then_some(("theirs", "reserved by PyTorch")));
    html! {
        (legend(&keys))
        svg viewBox={ "0 0 " (WIDTH) " " (bottom + 24.0) } role="img" aria-label="Memory over time" {
            @for bytes in (0..=most.div_ceil(tick)).map(|index| index.saturating_mul(tick)) {
                line x1=(LEFT) x2=(right) y1=(y(bytes)) y2=(y(bytes)) {}
                text x=(LEFT - 8.0) y=(y(bytes) + 4.0) text-anchor="end" { (Bytes(bytes)) }
            }
            polygon.used points={ (steps(&requested)) (right) "," (bottom) " " (LEFT) "," (bottom) } {}
            @if let Some(theirs) = &theirs { polyline.theirs points=(steps(theirs)) {} }
            polyline.ours points=(steps(&ours)) {}
            line.peak x1=(peak) x2=(peak) y1=(TOP - 4.0) y2=(bottom) {}
            text x=(peak.min(right - 8.0)) y=(TOP - 8.0) text-anchor="middle" { "peak" }
            text x=(LEFT) y=(bottom + 18.0) { "start" }
            text x=(right) y=(bottom + 18.0) text-anchor="end" { "event " (events) }
        }
    }
}

/// The requested bytes that are live after each event.
fn requested(trace: &Trace) -> impl Iterator<Item = (usize, u64)> {
    let (mut sizes, mut live) = (vec![0; trace.slots()], 0);
    trace.events().iter().enumerate().map(move |(index, event)| {
        match *event {
            Event::Alloc { slot, bytes, .. } => {
                sizes[slot as usize] = bytes;
                live += bytes;
            }
            Event::Free { slot } => live -= sizes[slot as usize],
            _ => {}
        }
        (index, live)
    })
}

/// The highest value in each column, so that no spike is lost. Each value holds from its event on.
fn highest(changes: impl Iterator<Item = (usize, u64)>, events: usize, columns: usize) -> Vec<u64> {
    let column_of = |event: usize| (event * columns / events.max(1)).min(columns - 1);
    let mut tops = vec![0; columns];
    let mut changes = changes.peekable();
    while let Some((from, bytes)) = changes.next() {
        let until = changes.peek().map_or(events, |&(next, _)| next).max(from + 1);
        for top in &mut tops[column_of(from)..=column_of(until - 1)] {
            *top = bytes.max(*top);
        }
    }
    tops
}

#[cfg(test)]
mod tests {
    use super::highest;

    #[test]
    fn a_spike_of_one_event_shows_in_its_column() {
        let changes = [(0, 5), (2500, 90), (2501, 7)];
        assert_eq!(highest(changes.into_iter(), 4000, 4), [5, 5, 90, 7]);
    }
}
