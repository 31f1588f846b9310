/// SplitMix64, so that a seed means the same in every release of every crate.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    /// From 1 byte to `2^octaves`, with each octave as likely as the next.
    pub(crate) fn size(&mut self, octaves: u64) -> u64 {
        let floor = 1 << self.below(octaves);
        floor + self.below(floor)
    }
}
