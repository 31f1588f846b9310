//! Every call of the device traits. Each chooses its arguments, and gives `None` if there is nothing
//! yet to call it on, or it failed.

mod memory;
mod streams;
mod work;

use crate::twins::Twins;

type Call = fn(&mut Twins<'_>) -> Option<()>;

/// Those that others depend on are listed more than once.
pub(crate) const CALLS: &[Call] = &[
    streams::create_stream,
    streams::create_stream,
    streams::adopt_peer_stream,
    streams::release_stream,
    streams::ask_a_stream,
    streams::record_fence,
    streams::record_device_fence,
    streams::suspend_or_resume,
    streams::ask_a_fence,
    streams::wait_on_device,
    streams::release_fence,
    streams::synchronize_device,
    streams::begin_capture,
    streams::end_capture,
    streams::release_graph,
    memory::describe,
    memory::reserve,
    memory::reserve_at,
    memory::create_page,
    memory::create_page,
    memory::map,
    memory::map,
    memory::map,
    memory::change_access,
    memory::unmap,
    memory::release_page,
    memory::export_and_import,
    memory::allocate,
    memory::allocate_on,
    memory::give_an_area_back,
    memory::allocate_host,
    memory::free_host,
    work::fill,
    work::fill,
    work::copy,
    work::copy,
    work::read,
    work::write,
    work::save_or_restore,
    work::check,
    work::signal,
    work::launch,
];
