//! The manual's sizes of tables, which people budget a microcontroller's memory by.

use pagequilt::{Capacity, MIB};

const PAGE: &str = include_str!("../../../docs/embedding.md");
const SIZE_CLASSES_AT_16_MIB: usize = 513;

/// Both counts are under 64, where a table has no bitmap of its own.
fn bytes_a_slot(set_count: fn(&mut Capacity, u32)) -> usize {
    let total = |count| {
        let mut capacity = Capacity::for_arena(16 * MIB, 2, 1);
        set_count(&mut capacity, count);
        capacity.metadata_bytes()
    };
    (total(48) - total(16)) / 32
}

#[test]
fn the_manual_gives_the_bytes_of_each_slot() {
    let lists = bytes_a_slot(|it, count| it.free_lists = count);
    let sizes = [
        ("blocks", bytes_a_slot(|it, count| it.blocks = count)),
        ("mappings", bytes_a_slot(|it, count| it.mappings = count)),
        ("regions", bytes_a_slot(|it, count| it.regions = count)),
        ("streams", bytes_a_slot(|it, count| it.streams = count)),
        ("free_lists", lists - 4 * SIZE_CLASSES_AT_16_MIB),
        ("holds", bytes_a_slot(|it, count| it.holds = count)),
        ("pools", bytes_a_slot(|it, count| it.pools = count)),
        ("imports", bytes_a_slot(|it, count| it.imports = count)),
        ("history", bytes_a_slot(|it, count| it.history = count)),
    ];
    for (field, bytes) in sizes {
        let row = PAGE.lines().find(|line| line.starts_with(&format!("| `{field}` |"))).unwrap();
        let last_cell = row.rsplit("| ").next().unwrap();
        let stated = last_cell.split([' ', ',']).next().unwrap();
        assert_eq!(stated, bytes.to_string(), "docs/embedding.md, on `{field}`");
    }
}
