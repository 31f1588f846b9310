//! The two sources of memory. This is all that differs between the servers that are compared.

use anyhow::Result;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, DevicePtr, DevicePtrMut, LaunchArgs, PushKernelArg,
};
use pagequilt_runtime::buffer::{Buffer, Stream, View};
use std::ops::Range;
use std::sync::Arc;

/// A stream that allocates.
pub trait Memory: Sync {
    type Buffer: DevicePtr<f32> + DevicePtrMut<f32> + Sync;
    type View<'a>: DevicePtr<f32>
    where
        Self: 'a;

    fn stream(&self) -> &Arc<CudaStream>;

    /// # Safety
    ///
    /// The values are unset.
    unsafe fn unset(&self, len: usize) -> Result<Self::Buffer>;

    fn upload(&self, values: &[f32]) -> Result<Self::Buffer>;

    /// Part of any stream's buffer, to read on this one.
    fn view<'a>(&'a self, buffer: &'a Self::Buffer, range: Range<usize>) -> Result<Self::View<'a>>;

    fn pass<'a>(
        launch: &mut LaunchArgs<'a>,
        out: &'a mut Self::Buffer,
        inputs: &'a [Self::View<'_>],
    );
}

impl Memory for Stream {
    type Buffer = Buffer<f32>;
    type View<'a> = View<'a, f32>;

    fn stream(&self) -> &Arc<CudaStream> {
        self
    }

    unsafe fn unset(&self, len: usize) -> Result<Buffer<f32>> {
        // SAFETY: the caller knows that the values are unset.
        Ok(unsafe { self.alloc(len) }?)
    }

    fn upload(&self, values: &[f32]) -> Result<Buffer<f32>> {
        Ok(self.clone_htod(values)?)
    }

    fn view<'a>(&'a self, buffer: &'a Buffer<f32>, range: Range<usize>) -> Result<View<'a, f32>> {
        Ok(buffer.on(self)?.slice(range)?)
    }

    fn pass<'a>(launch: &mut LaunchArgs<'a>, out: &'a mut Buffer<f32>, inputs: &'a [View<f32>]) {
        inputs.iter().fold(launch.arg(out), |launch, input| launch.arg(input));
    }
}

impl Memory for Arc<CudaStream> {
    type Buffer = CudaSlice<f32>;
    type View<'a> = CudaView<'a, f32>;

    fn stream(&self) -> &Arc<CudaStream> {
        self
    }

    unsafe fn unset(&self, len: usize) -> Result<CudaSlice<f32>> {
        // SAFETY: the caller knows that the values are unset.
        Ok(unsafe { self.alloc(len) }?)
    }

    fn upload(&self, values: &[f32]) -> Result<CudaSlice<f32>> {
        Ok(self.clone_htod(values)?)
    }

    fn view<'a>(
        &self,
        buffer: &'a CudaSlice<f32>,
        range: Range<usize>,
    ) -> Result<CudaView<'a, f32>> {
        Ok(buffer.slice(range))
    }

    fn pass<'a>(
        launch: &mut LaunchArgs<'a>,
        out: &'a mut CudaSlice<f32>,
        inputs: &'a [CudaView<f32>],
    ) {
        inputs.iter().fold(launch.arg(out), |launch, input| launch.arg(input));
    }
}
