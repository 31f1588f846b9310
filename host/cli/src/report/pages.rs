//! The map of pages: a square a page, filled as far as the page is in use.

use super::legend;
use crate::text::count;
use maud::{Markup, html};
use pagequilt::{Address, Bytes, Config};
use pagequilt_files::snapshot::{Segment, State};

const MOST_CELLS: u64 = 2560;
const CELLS_A_ROW: usize = 80;
const PITCH: usize = 12;
const SIDE: f64 = 11.0;

#[derive(Clone, Copy, Default)]
struct Cell {
    address: u64,
    bytes: u64,
    live: u64,
    pending: u64,
}

pub(super) fn render(segments: &[Segment], config: &Config) -> Markup {
    let classes =
        [("Large", false, config.large_page_size), ("Small", true, config.small_page_size)];
    html! {
        (legend(&[("used", "in use"), ("pending", "awaiting another stream"), ("free", "free")]))
        @for (label, is_small, page) in classes {
            (map(label, segments.iter().filter(|s| s.is_small == is_small).collect(), page))
        }
    }
}

fn map(label: &str, segments: Vec<&Segment>, page: u64) -> Markup {
    let total: u64 = segments.iter().map(|segment| segment.bytes).sum();
    if total == 0 {
        return html! {};
    }
    let cell_bytes = total.div_ceil(page).div_ceil(MOST_CELLS) * page;
    let cells = cells(&segments, cell_bytes);
    let live: u64 = cells.iter().map(|cell| cell.live).sum();
    let height = cells.len().div_ceil(CELLS_A_ROW) * PITCH;
    html! {
        p.note {
            (label) " requests: " (Bytes(live)) " in use of " (Bytes(total)) ", in "
            (count(segments.len(), "run")) " of addresses. A square is " (Bytes(cell_bytes)) "."
        }
        svg viewBox={ "0 0 " (CELLS_A_ROW * PITCH) " " (height) } role="img" aria-label="Pages" {
            @for (index, cell) in cells.iter().enumerate() {
                @let (x, y) = (index % CELLS_A_ROW * PITCH, index / CELLS_A_ROW * PITCH);
                @let layers = [("free", cell.bytes), ("pending", cell.live + cell.pending), ("used", cell.live)];
                g {
                    title { (Address(cell.address)) ": " (Bytes(cell.live)) " in use" }
                    // Each layer covers the left of the one before, and a hidden one is left out.
                    @for (layer, &(class, bytes)) in layers.iter().enumerate() {
                        @if bytes > layers.get(layer + 1).map_or(0, |&(_, above)| above) {
                            @let width = SIDE * bytes as f64 / cell_bytes as f64;
                            rect class=(class) x=(x) y=(y) width=(format!("{width:.1}")) height=(SIDE) {}
                        }
                    }
                }
            }
        }
    }
}

/// Lays the segments end to end, and cuts them into cells.
fn cells(segments: &[&Segment], cell_bytes: u64) -> Vec<Cell> {
    let mut cells = Vec::new();
    let mut cell = Cell::default();
    for block in segments.iter().flat_map(|segment| &segment.blocks) {
        let mut done = 0;
        while done < block.bytes {
            if cell.bytes == 0 {
                cell.address = block.address + done;
            }
            let part = (block.bytes - done).min(cell_bytes - cell.bytes);
            cell.bytes += part;
            cell.live += if block.state == State::Live { part } else { 0 };
            cell.pending += if block.state == State::Pending { part } else { 0 };
            done += part;
            if cell.bytes == cell_bytes {
                cells.push(std::mem::take(&mut cell));
            }
        }
    }
    cells.extend((cell.bytes > 0).then_some(cell));
    cells
}
