//! Streams, and their progress.

use crate::StreamOp;
use crate::model::Model;
use crate::shadow::{Place, Stream};
use pagequilt::hal::Streams;
use pagequilt::{Error, StreamOptions};

/// Retired ones included, so that the roomy table never fills.
const MOST_STREAMS: usize = 10;

impl Model {
    pub(crate) fn advance(&mut self, nth: u8, steps: u8) {
        let streams =
            self.shadow.streams.iter().map(|stream| stream.handle).chain([self.shadow.unseen]);
        let stream = streams.cycle().nth(nth.into()).unwrap_or(self.shadow.unseen);
        self.device.advance(stream, if steps < 128 { usize::from(steps % 8) } else { usize::MAX });
    }

    pub(crate) fn device_is_idle(&self) -> bool {
        let streams = self.shadow.streams.iter().map(|stream| stream.handle);
        streams
            .chain([self.shadow.unseen, self.default_stream])
            .all(|it| self.device.queued(it) == 0)
    }

    pub(crate) fn stream_op(&mut self, op: StreamOp) {
        match op {
            StreamOp::Create => self.add_stream(false, false),
            StreamOp::Register { foreign, never_waited_for } => {
                self.add_stream(foreign, never_waited_for);
            }
            StreamOp::Retire(nth) => {
                self.shadow.stream(nth).into_iter().for_each(|stream| self.retire(stream));
            }
            StreamOp::Abandon(nth) => {
                let open = self.shadow.stream(nth).filter(|&stream| self.shadow.is_open(stream));
                let Some(stream) = open else { return };
                let (id, calls) = (self.shadow.streams[stream].id, self.device.total_calls());
                self.call(|allocator| allocator.abandon_stream(id)).expect("it is registered");
                assert_eq!(self.device.total_calls(), calls + 1, "only its handle is given up");
                let stream = &mut self.shadow.streams[stream];
                (stream.retired, stream.foreign) = (true, true);
            }
            StreamOp::FinishAll => self.device.finish_all(),
        }
    }

    pub(crate) fn retire(&mut self, stream: Place) {
        let id = self.shadow.streams[stream].id;
        let answer = self.call(|allocator| allocator.retire_stream(id));
        if self.shadow.is_capturing(stream) && !self.device.is_lost() {
            self.expect_error(answer, Error::Capturing);
        } else {
            self.shadow.streams[stream].retired = self.accept(answer).is_some();
        }
    }

    fn add_stream(&mut self, foreign: bool, never_waited_for: bool) {
        if self.shadow.streams.len() == MOST_STREAMS {
            return;
        }
        let options = StreamOptions::default();
        let options = if foreign { options.foreign() } else { options };
        let options = if never_waited_for { options.never_waited_for() } else { options };
        let answer = if options == StreamOptions::default() {
            self.call(|allocator| allocator.create_stream())
        } else {
            let Ok(handle) = self.device.create_stream() else { return };
            let answer = self.call(|allocator| allocator.register_stream(handle, options));
            answer.inspect_err(|_| _ = self.device.release_stream(handle))
        };
        let Some(id) = self.accept(answer) else { return };
        let handle = self.allocator.stream_handle(id).expect("the stream is registered");
        let handle = self.device.adopt_stream(handle);
        let (retired, awaited) = (false, false);
        self.shadow.streams.push(Stream {
            id,
            handle,
            foreign,
            never_waited_for,
            retired,
            awaited,
        });
    }
}
