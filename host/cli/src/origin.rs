//! Saying where a block came from, by the frame of its stack that means most to the job's author.

use crate::text::tame;
use pagequilt_files::snapshot::{Frame, Stack};

/// How the names start of the native frames that every allocation has.
const PLUMBING: [&str; 11] = [
    "torch::unwind",
    "torch::CapturedTraceback",
    "torch::cuda::",
    "gather",
    "c10::",
    "at::",
    "std::",
    "pagequilt",
    "(anonymous namespace)",
    "void ",
    "?",
];

pub(crate) fn frame(frame: &Frame) -> String {
    match &*frame.filename {
        "" | "?" | "??" => tame(&frame.name),
        filename => format!("{} ({}:{})", tame(&frame.name), tame(filename), frame.line),
    }
}

/// The innermost Python frame. Autograd's threads have none, so next comes the backward node, then
/// the operator that was called, then the first native frame outside PyTorch's allocator.
pub(crate) fn origin(stack: &Stack) -> Option<String> {
    let frames = || stack.iter().map(|frame| &**frame);
    let is_plumbing = |frame: &Frame| PLUMBING.iter().any(|start| frame.name.starts_with(start));
    (frames().find(|frame| is_python(frame)).map(frame))
        .or_else(|| frames().find_map(|frame| backward_node(&frame.name)).map(tame))
        .or_else(|| frames().rev().find_map(|frame| operator(&frame.name)))
        .or_else(|| frames().find(|frame| !is_plumbing(frame)).map(frame))
}

/// Code from a notebook, `-c` or `exec` has a file name such as `<string>`.
fn is_python(frame: &Frame) -> bool {
    let has_no_file = frame.filename.starts_with('<') && frame.line > 0;
    has_no_file || frame.filename.ends_with(".py") || &*frame.name == "<module>"
}

/// `MmBackward0`, of `torch::autograd::generated::MmBackward0::apply(…)`.
fn backward_node(name: &str) -> Option<&str> {
    let (class, _) = name.strip_prefix("torch::autograd::")?.split_once("::apply(")?;
    let custom = class.strip_prefix("CppNode<").and_then(|own| own.strip_suffix('>'));
    Some(custom.unwrap_or(class.trim_start_matches("generated::")))
}

/// `aten::mm`, of `at::_ops::mm::call(…)`.
fn operator(name: &str) -> Option<String> {
    let (operator, _) = name.strip_prefix("at::_ops::")?.split_once("::")?;
    Some(format!("aten::{}", tame(operator)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;

    /// Under the frames that take the stack, and above those that start a thread.
    fn origin_of(middle: &[(&str, &str, u64)]) -> Option<String> {
        let inner = [
            ("torch::unwind::unwind()", "??", 0),
            ("torch::CapturedTraceback::gather(bool, bool, bool)", "??", 0),
            ("gather_with_cpp()", "memory_snapshot.cpp", 0),
            ("c10::cuda::CUDACachingAllocator::Native::malloc()", "", 0),
            ("??", "libtorch_cuda.so", 4096),
            ("at::detail::empty_cuda(...)", "??", 0),
        ];
        let frames = inner.iter().chain(middle);
        origin(&frames.map(|&(name, file, line)| Arc::new(Frame::new(name, file, line))).collect())
    }

    #[test]
    fn the_most_telling_frame_is_chosen() {
        let native = |name| (name, "??", 0);
        let [empty, mm] = ["at::_ops::empty::call(...)", "at::_ops::mm::call(...)"].map(native);
        let node = native("torch::autograd::generated::MmBackward0::apply(std::vector<T>&&)");
        let engine = native("torch::autograd::Engine::thread_main(...)");
        for (middle, expected) in [
            (&[mm, node, ("hook", "train.py", 7)][..], "hook (train.py:7)"),
            (&[("run", "<artificial>", 0), ("step", "<stdin>", 3)], "step (<stdin>:3)"),
            (&[mm, ("<module>", "/usr/bin/serve", 9)], "<module> (/usr/bin/serve:9)"),
            (&[empty, mm, node, engine], "MmBackward0"),
            (&[mm, native("torch::autograd::AccumulateGrad::apply(T)"), engine], "AccumulateGrad"),
            (&[mm, native("torch::autograd::CppNode<my::Roi>::apply(T)"), engine], "my::Roi"),
            (&[empty, mm, engine], "aten::mm"),
            (&[("load_weights()", "model.cpp", 40)], "load_weights() (model.cpp:40)"),
            (&[native("main")], "main"),
        ] {
            assert_eq!(origin_of(middle).as_deref(), Some(expected));
        }
        assert_eq!(origin_of(&[]), None);
    }
}
