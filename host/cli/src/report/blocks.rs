//! The largest blocks at the peak, and where they came from.

use crate::origin::{frame, origin};
use crate::source::Source;
use crate::text::count;
use maud::{Markup, html};
use pagequilt::Bytes;
use pagequilt_files::Trace;
use pagequilt_files::snapshot::Stack;
use pagequilt_files::trace::Event;
use std::cmp::Reverse;

const MOST_BLOCKS: usize = 20;
const MOST_FRAMES: usize = 40;

#[derive(Clone, Copy)]
struct Live {
    bytes: u64,
    event: usize,
    /// How many requests came before it.
    request: usize,
}

pub(super) fn render(source: &Source) -> Markup {
    let trace = source.trace();
    let live = live_at_peak(trace);
    let stack = |block: &Live| source.recorded()?.job.stacks.get(block.request);
    html! {
        p.note { (count(live.len(), "block")) " in all." }
        table {
            tr { th { "Size" } th { "Share" } th { "Allocated at" } th { "Frames" } }
            @for block in live.iter().take(MOST_BLOCKS) {
                tr {
                    td { (Bytes(block.bytes)) }
                    td { (format!("{:.1}%", 100.0 * block.bytes as f64 / trace.peak_bytes() as f64)) }
                    td { (source.place(block.event)) }
                    td { (frames(stack(block).unwrap_or(&Stack::default()))) }
                }
            }
        }
    }
}

fn frames(stack: &Stack) -> Markup {
    if stack.is_empty() {
        return html! { span.note { "not recorded" } };
    }
    let origin = origin(stack).unwrap_or_else(|| "only the allocator's own".to_owned());
    // Where some must go, those without a source line say the least.
    let has_lines = stack.len() > MOST_FRAMES && stack.iter().any(|frame| frame.line > 0);
    let shown: Vec<_> =
        stack.iter().filter(|f| !has_lines || f.line > 0).take(MOST_FRAMES).collect();
    html! {
        details {
            summary { (origin) }
            ol { @for shown in &shown { li { (frame(shown)) } } }
            @if shown.len() < stack.len() {
                span.note { "and " (count(stack.len() - shown.len(), "other frame")) }
            }
        }
    }
}

/// Largest first.
fn live_at_peak(trace: &Trace) -> Vec<Live> {
    let (mut slots, mut request) = (vec![None; trace.slots()], 0);
    for (event, kind) in trace.events()[..trace.peak_events()].iter().enumerate() {
        match *kind {
            Event::Alloc { slot, bytes, .. } => {
                slots[slot as usize] = Some(Live { bytes, event, request });
                request += 1;
            }
            Event::Free { slot } => slots[slot as usize] = None,
            _ => {}
        }
    }
    let mut live: Vec<_> = slots.into_iter().flatten().collect();
    live.sort_by_key(|block| (Reverse(block.bytes), block.event));
    live
}
