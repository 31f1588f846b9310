//! Cases that run the allocator on the device, with each backing that the device supports.

mod bench;
mod blocks;
mod features;

use super::Case;
use bench::Kind;
use blocks::*;
use features::*;

/// Lists functions as cases that each get a new allocator with one backing.
macro_rules! on_backing {
    ($group:literal, $kind:expr, $($run:ident),* $(,)?) => {
        &[$(Case::new(concat!($group, "/", stringify!($run)), |rig| bench::run(rig, $kind, $run))),*]
    };
}

/// The same, after the cases that hold for any backing.
macro_rules! with_common_cases {
    ($group:literal, $kind:expr, $($run:ident),* $(,)?) => {
        on_backing!(
            $group,
            $kind,
            blocks_keep_their_contents,
            blocks_are_aligned_on_request,
            a_freed_block_waits_for_its_own_stream,
            a_freed_block_waits_for_a_recorded_stream,
            the_limit_holds_and_a_busy_block_is_waited_for,
            $($run),*
        )
    };
}

/// Lists the case of `cross_stream:all_finished` for each backing.
macro_rules! all_finished {
    ($($backing:literal: $kind:expr),* $(,)?) => {
        &[$(Case::new(
            concat!("all_finished/", $backing, "_memory_waits_for_an_undeclared_reader"),
            |rig| bench::run_all_finished(rig, $kind, memory_waits_for_an_undeclared_reader),
        )),*]
    };
}

pub(super) const GROUPS: &[&[Case]] = &[
    with_common_cases!(
        "paged",
        Kind::Paged,
        trimming_returns_the_memory,
        idle_pages_move_under_queued_work,
        a_block_outlives_its_pool,
        a_graph_replays_after_churn_and_a_trim,
        a_pause_returns_the_memory_or_is_unsupported,
        contents_and_graphs_survive_a_pause_or_its_refusal,
        a_buffer_grows_and_shrinks_in_place,
    ),
    with_common_cases!(
        "plain",
        Kind::Plain,
        trimming_returns_the_memory,
        a_block_outlives_its_pool,
        a_graph_replays_after_churn_and_a_trim,
    ),
    with_common_cases!("ordered", Kind::Ordered, trimming_returns_the_memory),
    with_common_cases!("dedicated", Kind::Dedicated, trimming_returns_the_memory),
    with_common_cases!("custom", Kind::Custom, trimming_returns_the_memory),
    with_common_cases!("arena", Kind::Arena,),
    all_finished!("paged": Kind::Paged, "plain": Kind::Plain, "ordered": Kind::Ordered),
    on_backing!(
        "guarded",
        Kind::Guarded,
        blocks_keep_their_contents,
        guard_mode_notices_an_overrun
    ),
];
