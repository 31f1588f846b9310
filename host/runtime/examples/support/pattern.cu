// Word i of a pattern depends on i, so a page at the wrong address shows as well as a foreign write.

__device__ unsigned word_of(unsigned seed, u64 i) { return seed + (unsigned)i * 2654435761u; }

extern "C" __global__ void write_pattern(unsigned *words, u64 count, unsigned seed, unsigned *) {
    EACH(i, count) words[i] = word_of(seed, i);
}

extern "C" __global__ void check_pattern(unsigned *words, u64 count, unsigned seed, u64 *wrong) {
    EACH(i, count) if (words[i] != word_of(seed, i)) atomicAdd(wrong, 1ull);
}

extern "C" __global__ void add(unsigned *words, u64 count, unsigned step, unsigned *sums) {
    EACH(i, count) sums[i] = words[i] + step;
}
