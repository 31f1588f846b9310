//! The HTML report: one page with no script, whose size does not depend on the trace's.
//!
//! Every piece of text goes through `maud`, which escapes it.

mod blocks;
mod chart;
mod pages;

use crate::Error;
use crate::replay::{Outcome, Setup};
use crate::source::Source;
use crate::text::ratio;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use pagequilt::Bytes;
use std::path::Path;

pub(crate) fn save(
    path: &Path,
    source: &Source,
    setup: &Setup,
    outcome: &Outcome,
) -> Result<(), Error> {
    std::fs::write(path, render(source, setup, outcome)).map_err(Error::writing(path))
}

fn render(source: &Source, setup: &Setup, outcome: &Outcome) -> String {
    let trace = source.trace();
    let recorded = source.recorded();
    let reserved = |label, bytes| {
        let share = ratio(bytes, trace.peak_bytes()).map(|ratio| format!("{ratio:.3} × requested"));
        figure(label, Bytes(bytes).to_string(), share.unwrap_or_default())
    };
    let stop = outcome.failure.as_ref().filter(|failure| failure.pass == 0);
    let stopped_short = stop.is_some_and(|failure| failure.index < trace.peak_events());
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "pagequilt: " (source.name) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (source.name) }
                p.note {
                    "Replayed on " (outcome.device_name) ", with "
                    @if setup.settings.text.is_empty() { "the default settings" }
                    @else { code { (setup.settings.text) } }
                    "."
                }
                @if let Some(failure) = &outcome.failure {
                    p.failure { "The replay stopped early: " (failure.describe(source)) }
                }
                @for note in recorded.iter().flat_map(|recorded| recorded.notes()) {
                    p.note { (note) }
                }
                div.figures {
                    (figure("Peak requested", Bytes(trace.peak_bytes()).to_string(), String::new()))
                    @if stop.is_some() {
                        @let bytes = Bytes(outcome.peak_reserved_bytes).to_string();
                        (figure("pagequilt reserved", bytes, "before it stopped".into()))
                    } @else {
                        (reserved("pagequilt reserved", outcome.peak_reserved_bytes))
                    }
                    @if let Some(recorded) = recorded {
                        (reserved("PyTorch reserved", recorded.facts.peak_reserved_bytes))
                    }
                    (figure("Page moves", outcome.page_moves.to_string(), String::new()))
                }
                h2 { "Memory over time" }
                (chart::render(source, &outcome.reserved))
                h2 { "Pages " @if stopped_short { "where the replay stopped" } @else { "at the peak" } }
                (pages::render(&outcome.at_peak))
                h2 { "Largest blocks at the peak" }
                (blocks::render(source))
            }
        }
    };
    page.into_string()
}

fn figure(label: &str, value: String, detail: String) -> Markup {
    html! { div { span.note { (label) } strong { (value) } span.note { (detail) } } }
}

/// The key to a picture's colours: a class of the style sheet, and what it stands for.
fn legend(entries: &[(&str, &str)]) -> Markup {
    html! { p.legend { @for (class, label) in entries { span { i class=(class) {} (label) } } } }
}
