//! Searching for the workload on which the policy is furthest behind its alternatives.

use crate::Result;
use crate::memory::measure;
use crate::script::Script;
use crate::workloads::Workload;
use fastrand::Rng;
use pagequilt_runtime::mock::Lag;
use pagequilt_runtime::{Bytes, Config, GIB, KIB, MIB};
use std::fmt;

const RIVALS: [&str; 2] = ["large_page_size:2MiB", "expandable_segments:False"];
const LEAST_PEAK: u64 = 2_000_000_000;
const MOST_PHASES: usize = 4;
const MOST_BLOCKS: u64 = 20_000;

/// Blocks of two sizes are asked for in turn, and then most are freed.
#[derive(Clone, Copy, Debug)]
struct Phase {
    total: u64,
    sizes: [u64; 2],
    /// One block in this many stays. With 0, none does.
    keep_one_in: usize,
    stream: u16,
    waits: bool,
}

impl Phase {
    fn random(random: &mut Rng) -> Self {
        let mut size = || (4.0 * KIB as f64 * 2f64.powf(random.f64() * 17.0)) as u64;
        Self {
            sizes: [size(), size()],
            total: random.u64(256 * MIB..=4 * GIB),
            keep_one_in: random.choice([0, 0, 1, 2, 2, 3, 8, 20]).unwrap_or_default(),
            stream: u16::from(random.u8(..4) == 0),
            waits: random.bool(),
        }
    }

    fn mutate(&mut self, random: &mut Rng) {
        let other = Self::random(random);
        let (which, factor) = (random.usize(..2), 2f64.powf(random.f64() * 2.0 - 1.0));
        match random.u8(..6) {
            0 => self.sizes[which] = other.sizes[which],
            1 => self.sizes[which] = ((self.sizes[which] as f64 * factor) as u64).clamp(512, GIB),
            2 => self.total = other.total,
            3 => self.keep_one_in = other.keep_one_in,
            4 => self.stream = other.stream,
            _ => self.waits = !self.waits,
        }
    }

    fn write(&self, script: &mut Script) {
        script.switch_to(self.stream);
        let pairs = self.total.div_ceil(self.sizes.iter().sum()).min(MOST_BLOCKS / 2);
        let sizes = self.sizes.into_iter().cycle().take(2 * pairs as usize);
        let blocks: Vec<_> = sizes.map(|size| script.allocate(size - size / 10..=size)).collect();
        let stays = |at: usize| at.checked_rem(self.keep_one_in) == Some(0);
        script.free(blocks.into_iter().enumerate().filter(|&(at, _)| !stays(at)).map(|it| it.1));
        if self.waits {
            script.step();
        }
    }
}

/// A workload, and what it takes with the settings under test and with the better rival.
#[derive(Clone, Debug)]
pub struct Finding {
    phases: Vec<Phase>,
    lag: Lag,
    /// Reserved over requested bytes.
    pub ratio: f64,
    /// The lower of that ratio on 2 MiB pages, and on plain segments.
    pub rival: f64,
}

impl Finding {
    /// `None` if the workload is too small to count.
    fn of(phases: Vec<Phase>, config: &Config, lag: Lag) -> Result<Option<Self>> {
        let workload = workload(&phases);
        if workload.peak_bytes() < LEAST_PEAK {
            return Ok(None);
        }
        let mut rival = f64::INFINITY;
        for settings in RIVALS {
            rival = rival.min(measure(&workload, &settings.parse()?, lag)?.ratio);
        }
        Ok(Some(Self { phases, lag, ratio: measure(&workload, config, lag)?.ratio, rival }))
    }

    /// How far it is behind.
    pub fn gap(&self) -> f64 {
        self.ratio - self.rival
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peak = Bytes(workload(&self.phases).peak_bytes());
        write!(f, "{:.3} against {:.3}, {:?}, peak {peak}", self.ratio, self.rival, self.lag)?;
        for &Phase { total, sizes, keep_one_in, stream, waits } in &self.phases {
            let (total, [first, second]) = (Bytes(total), sizes.map(Bytes));
            write!(f, "\n  stream {stream}: {total} in blocks of {first} and {second}")?;
            match keep_one_in {
                0 => write!(f, ", all freed")?,
                count => write!(f, ", 1 in {count} kept")?,
            }
            write!(f, "{}", if waits { "; the host waits" } else { "" })?;
        }
        Ok(())
    }
}

fn workload(phases: &[Phase]) -> Workload {
    let mut script = Script::new(0);
    phases.iter().for_each(|phase| phase.write(&mut script));
    script.finish()
}

/// Climbs from a random workload, by `tries` mutations. `None` if all were too small.
pub fn climb(seed: u64, tries: u32, config: &Config, lag: Lag) -> Result<Option<Finding>> {
    let mut random = Rng::with_seed(seed);
    let mut worst: Option<Finding> = None;
    for _ in 0..tries {
        let mut phases = worst.as_ref().map_or_else(Vec::new, |worst| worst.phases.clone());
        while phases.len() < 2 {
            phases.push(Phase::random(&mut random));
        }
        let at = random.usize(..phases.len());
        match random.u8(..8) {
            0 if phases.len() < MOST_PHASES => phases.insert(at, Phase::random(&mut random)),
            1 => drop(phases.remove(at)),
            _ => phases[at].mutate(&mut random),
        }
        let found = Finding::of(phases, config, lag)?;
        let is_worse = |it: &Finding| worst.as_ref().is_none_or(|worst| it.gap() >= worst.gap());
        worst = found.filter(is_worse).or(worst);
    }
    Ok(worst)
}
