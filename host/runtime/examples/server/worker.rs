//! One request's way through the model, on CUDA.

use super::memory::Memory;
use super::model::{self, EMBEDDING, HEAD, HIDDEN, LAYERS, WIDTH};
use crate::support::rig::{compile, grid};
use anyhow::Result;
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaFunction, DeviceSlice, PushKernelArg};
use pagequilt_runtime::cuda::CudaDevice;
use std::ops::Range;

pub struct Kernels {
    embed: CudaFunction,
    gate: CudaFunction,
    add: CudaFunction,
}

impl Kernels {
    pub fn new(cuda: &CudaDevice) -> Result<Self> {
        let module = compile(cuda, &format!("#define WIDTH {WIDTH}\n{}", include_str!("mlp.cu")))?;
        let [embed, gate, add] = ["embed", "gate", "add"].map(|name| module.load_function(name));
        Ok(Self { embed: embed?, gate: gate?, add: add? })
    }
}

pub struct Worker<'a, M: Memory> {
    pub memory: &'a M,
    /// On the same stream as `memory`.
    pub blas: &'a CudaBlas,
    pub kernels: &'a Kernels,
    /// Uploaded on another stream, and shared by all workers.
    pub weights: &'a M::Buffer,
}

impl<M: Memory> Worker<'_, M> {
    /// Gives each token's score. Every tensor is allocated when needed and dropped when done with.
    pub fn serve(&self, tokens: &[f32]) -> Result<Vec<f32>> {
        let (kernels, rows) = (self.kernels, tokens.len());
        let tokens = self.memory.upload(tokens)?;
        let table = self.memory.view(self.weights, EMBEDDING)?;
        let mut state = self.map(&kernels.embed, rows * WIDTH, [self.all(&tokens)?, table])?;
        for layer in 0..LAYERS {
            let [gate, up, down] = model::matrices(layer);
            let hidden = {
                let (gates, values) =
                    (self.times(&state, WIDTH, gate)?, self.times(&state, WIDTH, up)?);
                self.map(&kernels.gate, rows * HIDDEN, [self.all(&gates)?, self.all(&values)?])?
            };
            let change = self.times(&hidden, HIDDEN, down)?;
            let sum =
                self.map(&kernels.add, rows * WIDTH, [self.all(&state)?, self.all(&change)?])?;
            state = sum;
        }
        let scores = self.times(&state, WIDTH, HEAD)?;
        // A copy to pageable memory would wait inside the driver, and hold up the other workers.
        self.memory.stream().synchronize()?;
        Ok(self.memory.stream().clone_dtoh(&scores)?)
    }

    fn all<'a>(&'a self, buffer: &'a M::Buffer) -> Result<M::View<'a>> {
        self.memory.view(buffer, 0..buffer.len())
    }

    fn map(
        &self,
        kernel: &CudaFunction,
        len: usize,
        inputs: [M::View<'_>; 2],
    ) -> Result<M::Buffer> {
        // SAFETY: the kernel writes every value.
        let (mut out, count) = (unsafe { self.memory.unset(len) }?, len as u64);
        let mut launch = self.memory.stream().launch_builder(kernel);
        M::pass(&mut launch, &mut out, &inputs);
        // SAFETY: each kernel takes these arguments, all of which are for this stream, and reads
        // no more of its inputs than `serve` gives it.
        unsafe { launch.arg(&count).launch(grid(count)) }?;
        Ok(out)
    }

    /// Multiplies rows of `inner` values by a matrix of the weights.
    fn times(&self, rows: &M::Buffer, inner: usize, matrix: Range<usize>) -> Result<M::Buffer> {
        let (count, outer) = (rows.len() / inner, matrix.len() / inner);
        // cuBLAS is column-major, so it is given the transposed product.
        let (m, n, k) = (outer as i32, count as i32, inner as i32);
        let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
        let config =
            GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda: m, ldb: k, beta: 0.0, ldc: m };
        // SAFETY: the sizes are the operands' own, and with a beta of 0 the product is only written.
        unsafe {
            let mut product = self.memory.unset(count * outer)?;
            self.blas.gemm(config, &self.memory.view(self.weights, matrix)?, rows, &mut product)?;
            Ok(product)
        }
    }
}
