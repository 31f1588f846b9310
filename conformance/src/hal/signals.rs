use crate::rig::Rig;
use crate::step::{OTHER_WORD, Step, WORD, beside, fails_with, past, refused};
use pagequilt::Address;
use pagequilt::hal::{ErrorKind, StreamHandle};
use std::thread;
use std::time::Duration;

cases! { "signals":
    a_signal_orders_the_sender_before_the_receiver,
    a_signal_that_cannot_proceed_times_out_and_the_device_goes_on,
    a_replayed_signal_times_out_on_the_stream_that_replays_it,
    a_host_wait_lets_other_threads_call,
    an_unaligned_word_is_refused(misuse),
}

const BRIEF: Duration = Duration::from_millis(10);
const PATIENT: Duration = Duration::from_secs(5);

fn lowered_word(rig: &Rig, stream: StreamHandle) -> Step<Address> {
    let word = rig.buffer(8)?;
    rig.transfer()?.write(stream, &[0; 8], word)?;
    Ok(word)
}

fn a_signal_orders_the_sender_before_the_receiver(rig: &Rig) -> Step {
    let (signals, transfer) = (rig.signals()?, rig.transfer()?);
    let (sender, receiver) = (rig.stream()?, rig.stream()?);
    let (word, data) = (lowered_word(rig, sender)?, rig.buffer(256)?);
    for contents in [WORD, OTHER_WORD] {
        rig.lag(sender)?;
        transfer.fill(sender, data, 256, contents)?;
        signals.put_signal(sender, word, PATIENT)?;
        signals.wait_signal(receiver, word, PATIENT)?;
        rig.expect_fill(receiver, data, 256, contents)?;
        signals.finish_signals(sender)?;
        signals.finish_signals(receiver)?;
        rig.expect_bytes(receiver, word, &[0; 8])?;
    }
    Ok(())
}

fn a_signal_that_cannot_proceed_times_out_and_the_device_goes_on(rig: &Rig) -> Step {
    let (signals, stream, bystander) = (rig.signals()?, rig.stream()?, rig.stream()?);
    let word = lowered_word(rig, stream)?;
    signals.wait_signal(stream, word, BRIEF)?;
    rig.streams().synchronize_stream(stream)?;
    signals.finish_signals(bystander)?;
    fails_with(ErrorKind::TimedOut, signals.finish_signals(stream))?;
    signals.put_signal(stream, word, PATIENT)?;
    signals.finish_signals(stream)?;
    signals.put_signal(stream, word, BRIEF)?;
    // Behind a signal that gave up, this one gives up at once. A HAL that waits hangs here.
    signals.put_signal(stream, word, PATIENT * 100)?;
    fails_with(ErrorKind::TimedOut, signals.finish_signals(stream))?;
    rig.expect_bytes(stream, word, &[1, 0, 0, 0, 0, 0, 0, 0])
}

fn a_replayed_signal_times_out_on_the_stream_that_replays_it(rig: &Rig) -> Step {
    let (signals, captured, replaying) = (rig.signals()?, rig.stream()?, rig.stream()?);
    let word = lowered_word(rig, captured)?;
    let graph = rig.capture(captured, || Ok(signals.wait_signal(captured, word, BRIEF)?))?;
    rig.graphs()?.launch(graph, replaying)?;
    rig.streams().synchronize_stream(replaying)?;
    signals.finish_signals(captured)?;
    fails_with(ErrorKind::TimedOut, signals.finish_signals(replaying))
}

/// A HAL that holds a lock while it waits keeps the signal from being sent in time.
fn a_host_wait_lets_other_threads_call(rig: &Rig) -> Step {
    let (signals, sender, receiver) = (rig.signals()?, rig.stream()?, rig.stream()?);
    let word = lowered_word(rig, sender)?;
    // A first signal may set things up in a way that waits for the device.
    signals.put_signal(sender, word, PATIENT)?;
    signals.wait_signal(sender, word, PATIENT)?;
    signals.finish_signals(sender)?;

    signals.wait_signal(receiver, word, PATIENT)?;
    let fence = rig.fence(receiver)?;
    let send = || {
        thread::sleep(BRIEF);
        let early = rig.streams().fence_passed(fence);
        signals.put_signal(sender, word, PATIENT)?;
        ensure!(!early?, "the fence passed before its signal was sent");
        Ok(())
    };
    beside(|| Ok(rig.streams().wait_on_host(fence)?), send)?;
    Ok(signals.finish_signals(receiver)?)
}

fn an_unaligned_word_is_refused(rig: &Rig) -> Step {
    let (signals, stream) = (rig.signals()?, rig.stream()?);
    let word = lowered_word(rig, stream)?;
    refused(signals.finish_signals(StreamHandle(0)))?;
    refused(signals.put_signal(StreamHandle(0), word, BRIEF))?;
    refused(signals.put_signal(stream, past(word, 2), BRIEF))?;
    refused(signals.wait_signal(stream, past(word, 2), BRIEF))
}
