//! A one-shot all-reduce over symmetric memory: every rank reads every rank's buffer, and adds.
//!
//! ```text
//! cargo run --release -p pagequilt-runtime --example all_reduce -- --device cuda --ranks 4
//! ```

mod ranks;

use clap::Parser;
use pagequilt_runtime::cuda::cudarc::driver::{
    CudaFunction, CudaStream, LaunchConfig, PushKernelArg,
};
use pagequilt_runtime::cuda::cudarc::nvrtc::Ptx;
use pagequilt_runtime::hal::{StreamHandle, Transfer};
use pagequilt_runtime::share::SymmetricMemory;
use pagequilt_runtime::{Address, Block, Bytes, Device};
use ranks::{Launch, Rank, Result, TIMEOUT};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

/// Sums a buffer over several ranks, and checks every word on each.
#[derive(Debug, Parser)]
struct Options {
    #[command(flatten)]
    launch: Launch,
    /// The 32-bit words in each rank's buffer.
    #[arg(long, default_value_t = 1 << 18, value_parser = clap::value_parser!(u32).range(1..=1 << 26))]
    words: u32,
    /// How many sums to take, each of new values.
    #[arg(long, default_value_t = 5)]
    rounds: u32,
}

/// Differs by rank, round and place, so that a stale or misplaced word spoils the sum.
fn input(rank: u32, round: u32, index: u32) -> u32 {
    (index ^ round << 26)
        .wrapping_add(1)
        .wrapping_mul(0x9e37_79b9)
        .rotate_left(rank)
        .wrapping_add(rank)
}

/// Adds up the buffers that the device's table points to.
enum Adder {
    Kernel(CudaFunction, Arc<CudaStream>),
    /// Where there is no kernel: copies of the buffers side by side, for the host to add.
    Copies(Vec<Address>),
}

struct Reducer<'a> {
    memory: &'a SymmetricMemory,
    transfer: &'a dyn Transfer,
    stream: StreamHandle,
    output: &'a Block,
}

impl Reducer<'_> {
    fn read<const N: usize>(&self, at: Address, bytes: u64) -> Result<Vec<[u8; N]>> {
        let mut values = vec![[0; N]; bytes as usize / N];
        self.transfer.read(self.stream, at, values.as_flattened_mut())?;
        Ok(values)
    }

    /// Called before any signal is queued, since loading a kernel can wait for a running one.
    fn adder(&self, device: &Device) -> Result<Adder> {
        if let Device::Cuda(cuda) = device {
            let module =
                cuda.context().load_module(Ptx::from_src(include_str!("all_reduce.ptx")))?;
            return Ok(Adder::Kernel(
                module.load_function("sum_ranks")?,
                cuda.cudarc_stream(self.stream)?,
            ));
        }
        let table = self.memory.buffer_table();
        let entries = self.read(table.address(), table.size())?;
        Ok(Adder::Copies(entries.into_iter().map(u64::from_le_bytes).map(Address).collect()))
    }

    fn queue(&self, adder: &Adder) -> Result {
        let bytes = self.memory.buffer().size();
        match adder {
            Adder::Kernel(kernel, stream) => {
                let (table, output) = (self.memory.buffer_table().address(), self.output.address());
                let (ranks, words) = (self.memory.ranks(), (bytes / 4) as u32);
                let mut launch = stream.launch_builder(kernel);
                launch.arg(&table.0).arg(&output.0).arg(&ranks).arg(&words);
                // SAFETY: these are the kernel's four parameters. The table lists `ranks` buffers,
                // and those and the output hold `words` words each.
                unsafe { launch.launch(LaunchConfig::for_num_elems(words)) }?;
            }
            Adder::Copies(buffers) => {
                for (nth, &buffer) in (0..).zip(buffers) {
                    let to = self.output.range(nth * bytes, bytes)?.address();
                    self.transfer.copy(self.stream, buffer, to, bytes)?;
                }
            }
        }
        Ok(())
    }

    fn sums(&self, adder: &Adder) -> Result<Vec<u32>> {
        let bytes = self.memory.buffer().size();
        let parts = if let Adder::Copies(buffers) = adder { buffers.len() as u64 } else { 1 };
        let mut sums = vec![0u32; bytes as usize / 4];
        for nth in 0..parts {
            let part = self.read(self.output.range(nth * bytes, bytes)?.address(), bytes)?;
            for (sum, word) in sums.iter_mut().zip(part) {
                *sum = sum.wrapping_add(u32::from_le_bytes(word));
            }
        }
        Ok(sums)
    }
}

fn all_reduce(options: &Options, Rank { allocator, stream, mut group, .. }: Rank) -> Result {
    let (rank, ranks, bytes) = (group.rank(), group.ranks(), 4 * u64::from(options.words));
    let memory = group.allocate_symmetric(&allocator, bytes, stream)?;
    let output = allocator.allocate(u64::from(ranks) * bytes, stream)?;
    let transfer = allocator.device().transfer().ok_or("the device cannot copy")?;
    let handle = allocator.stream_handle(stream)?;
    let reducer = Reducer { memory: &memory, transfer, stream: handle, output: &output };
    let (adder, start) = (reducer.adder(allocator.device())?, Instant::now());

    for round in 0..options.rounds {
        let mine: Vec<_> =
            (0..options.words).map(|it| input(rank, round, it).to_le_bytes()).collect();
        transfer.write(handle, mine.as_flattened(), memory.buffer().address())?;
        memory.barrier(stream, 0, TIMEOUT)?;
        reducer.queue(&adder)?;
        // No rank may write the next round's values while another still reads these.
        memory.barrier(stream, 0, TIMEOUT)?;
        memory.finish(stream)?;

        for (index, sum) in (0..).zip(reducer.sums(&adder)?) {
            let expected = (0..ranks).map(|it| input(it, round, index)).fold(0, u32::wrapping_add);
            if sum != expected {
                return Err(format!("round {round}: word {index} is {sum}, not {expected}").into());
            }
        }
    }

    allocator.free(output)?;
    group.all_gather(&[])?;
    if rank == 0 {
        let (device, size, rounds, time) =
            (allocator.device(), Bytes(bytes), options.rounds, start.elapsed());
        println!(
            "{ranks} ranks on {device}: {rounds} sums of {size} right on every rank, in {time:.1?}"
        );
    }
    Ok(())
}

fn run(options: &Options) -> Result {
    options.launch.run(|rank| all_reduce(options, rank))
}

fn main() -> ExitCode {
    ranks::exit_code(run(&Options::parse()))
}

#[test]
fn eight_ranks_on_the_mock_get_the_sum() {
    run(&Options::parse_from(["all_reduce", "--device=mock", "--ranks=8", "--words=4099"]))
        .unwrap();
}
