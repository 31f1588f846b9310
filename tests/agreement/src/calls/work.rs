use crate::twins::{Held, Twins};
use pagequilt::Address;
use pagequilt::hal::{HostMemory, Signals, StreamHandle};
use std::time::Duration;

/// The most that is copied to or from the host.
const HOST_BYTES: u64 = 4096;

/// Waits for the work that was just queued, unless it was captured.
pub(super) fn wait_for(twins: &mut Twins<'_>, stream: Held<StreamHandle>) -> Option<()> {
    twins.capturing.iter().all(|it| it.twin != stream.twin).then_some(())?;
    twins.call(stream.gpu, "finish_signals", stream, |it, side| {
        it.signals().unwrap().finish_signals(stream.twin[side])
    })?;
    Some(())
}

/// A range, the GPU that is to work on it, and mostly a stream of that GPU.
fn target(twins: &mut Twins<'_>) -> Option<(Held<Address>, usize, Held<StreamHandle>)> {
    let range = twins.range()?;
    let gpu = twins.pick(&[range.gpu, range.gpu, range.gpu, 1 - range.gpu]);
    Some((range, gpu, twins.stream(Some(gpu))?))
}

fn word(twins: &mut Twins<'_>) -> u32 {
    twins.pick(&[0, 1, 0x0403_0201, 0xD4C3_B2A1])
}

pub(super) fn fill(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.stream(None)?;
    fill_on(twins, stream)
}

pub(super) fn fill_on(twins: &mut Twins<'_>, stream: Held<StreamHandle>) -> Option<()> {
    let (range, gpu, word) = (twins.range()?, twins.caller(&stream), word(twins));
    twins.call(gpu, "fill", (stream, range, word), |it, side| {
        it.transfer().unwrap().fill(stream.twin[side], range.twin[side], range.bytes, word)
    })?;
    wait_for(twins, stream)
}

pub(super) fn copy(twins: &mut Twins<'_>) -> Option<()> {
    let ((from, gpu, stream), to) = (target(twins)?, twins.range()?);
    let bytes = twins.mostly(from.bytes.min(to.bytes), &[from.bytes, to.bytes]);
    twins.call(gpu, "copy", (stream, from, to, bytes), |it, side| {
        it.transfer().unwrap().copy(stream.twin[side], from.twin[side], to.twin[side], bytes)
    })?;
    wait_for(twins, stream)
}

pub(super) fn read(twins: &mut Twins<'_>) -> Option<()> {
    let (range, gpu, stream) = target(twins)?;
    let [mock, real] = twins.call(gpu, "read", (stream, range), |it, side| {
        let mut found = vec![0; range.bytes.min(HOST_BYTES) as usize];
        it.transfer().unwrap().read(stream.twin[side], range.twin[side], &mut found)?;
        Ok(found)
    })?;
    twins.agree(mock, real);
    Some(())
}

pub(super) fn write(twins: &mut Twins<'_>) -> Option<()> {
    let (range, gpu, stream) = target(twins)?;
    let data: Vec<_> = (0..range.bytes.min(HOST_BYTES)).map(|index| index as u8).collect();
    twins.call(gpu, "write", (stream, range), |it, side| {
        it.transfer().unwrap().write(stream.twin[side], &data, range.twin[side])
    })?;
    Some(())
}

pub(super) fn save_or_restore(twins: &mut Twins<'_>) -> Option<()> {
    let (range, gpu, stream) = target(twins)?;
    let buffer = twins.one_of(|twins| &twins.host_buffers, Some(gpu))?;
    let offset = twins.mostly(0, &[1, buffer.bytes, u64::MAX]);
    let (name, bytes) = (twins.pick(&["save", "restore"]), range.bytes.min(HOST_BYTES));
    twins.call(gpu, name, (stream, range, buffer, offset), |it, side| {
        let host: &dyn HostMemory = it.host_memory().unwrap();
        let (stream, at, buffer) = (stream.twin[side], range.twin[side], buffer.twin[side]);
        match name {
            "save" => host.save(stream, at, buffer, offset, bytes),
            _ => host.restore(stream, buffer, offset, at, bytes),
        }
    })?;
    wait_for(twins, stream)
}

pub(super) fn check(twins: &mut Twins<'_>) -> Option<()> {
    let ((range, gpu, stream), word) = (target(twins)?, word(twins));
    twins.call(gpu, "check", (stream, range, word), |it, side| {
        it.probe().unwrap().check(stream.twin[side], range.twin[side], range.bytes, word)
    })?;
    wait_for(twins, stream)
}

/// With no patience, so that one whose word is not ready gives up at once.
pub(super) fn signal(twins: &mut Twins<'_>) -> Option<()> {
    let (word, gpu, stream) = target(twins)?;
    let name = twins.pick(&["put_signal", "wait_signal"]);
    twins.call(gpu, name, (stream, word), |it, side| {
        let signal = if name == "put_signal" { Signals::put_signal } else { Signals::wait_signal };
        signal(it.signals().unwrap(), stream.twin[side], word.twin[side], Duration::ZERO)
    })?;
    wait_for(twins, stream)
}

/// Only while all that was ever handed out still means the same, as a graph may hold any address.
pub(super) fn launch(twins: &mut Twins<'_>) -> Option<()> {
    let graph = twins.one_of(|twins| &twins.graphs, None)?;
    twins.areas.iter().all(|area| twins.means_the_same(area)).then_some(())?;
    let gpu = twins.caller(&graph);
    let stream = twins.stream(Some(gpu))?;
    twins.call(gpu, "launch", (graph, stream), |it, side| {
        it.graphs().unwrap().launch(graph.twin[side], stream.twin[side])
    })?;
    wait_for(twins, stream)
}
