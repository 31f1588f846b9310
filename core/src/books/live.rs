//! Counts of live blocks, with exact peaks, at a few instructions a hit.
//!
//! Six peaks can be passed by one allocation. Instead of comparing with each, a size class is given
//! an allowance within which none can be; only when that runs out are the peaks looked at.

/// Blocks, bytes and requested bytes.
pub(crate) type Amounts = [u64; 3];

#[derive(Clone, Copy, Debug, Default)]
struct Class {
    /// How far it may rise. Negative, as a signed number, once it has risen further.
    allowance: Amounts,
    freed: Amounts,
    /// Its current amounts plus its allowance.
    ceiling: Amounts,
    peak: Amounts,
}

/// For small blocks and for large ones.
#[derive(Clone, Debug, Default)]
pub(crate) struct Live {
    classes: [Class; 2],
    peak: Amounts,
}

impl Live {
    #[inline(always)]
    pub(crate) fn allocate(&mut self, class: usize, amounts: Amounts) {
        let allowance = &mut self.classes[class].allowance;
        *allowance = core::array::from_fn(|at| allowance[at].wrapping_sub(amounts[at]));
        if ((allowance[0] | allowance[1] | allowance[2]) as i64) < 0 {
            self.renew(class);
        }
    }

    #[inline(always)]
    pub(crate) fn free(&mut self, class: usize, amounts: Amounts) {
        let class = &mut self.classes[class];
        for (at, amount) in amounts.into_iter().enumerate() {
            class.allowance[at] += amount;
            class.freed[at] = class.freed[at].wrapping_add(amount);
        }
    }

    /// Raises the peaks, and shares out the room below them, `first` class first.
    #[inline(never)]
    fn renew(&mut self, first: usize) {
        let pairs = self.current(0).into_iter().zip(self.current(1)).map(<[u64; 2]>::from);
        for (at, current) in pairs.enumerate() {
            let total = current[0] + current[1];
            self.peak[at] = self.peak[at].max(total);
            let mut room = self.peak[at] - total;
            for index in [first, 1 - first] {
                let (class, now) = (&mut self.classes[index], current[index]);
                class.peak[at] = class.peak[at].max(now);
                class.allowance[at] = room.min(class.peak[at] - now);
                class.ceiling[at] = now + class.allowance[at];
                room -= class.allowance[at];
            }
        }
    }

    #[inline]
    pub(crate) fn current(&self, class: usize) -> Amounts {
        let class = &self.classes[class];
        core::array::from_fn(|at| class.ceiling[at].wrapping_sub(class.allowance[at]))
    }

    pub(crate) fn freed(&self, class: usize) -> Amounts {
        self.classes[class].freed
    }

    pub(crate) fn peak_of(&self, class: usize) -> Amounts {
        self.classes[class].peak
    }

    pub(crate) fn peak(&self) -> Amounts {
        self.peak
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.peak = Amounts::default();
        self.classes.iter_mut().for_each(|class| class.peak = Amounts::default());
        self.renew(0);
    }

    pub(crate) fn reset_freed(&mut self) {
        self.classes.iter_mut().for_each(|class| class.freed = Amounts::default());
    }
}
