// The kernels that pagequilt-hal-support's KERNEL_NAMES describes. hiprtc compiles them, with
// CLOCK_KILOHERTZ set to the rate of the device's wall clock.

typedef unsigned long long u64;

__device__ static u64 now() {
#ifdef __CUDA_ARCH__  // HIP's NVIDIA back end has no wall_clock64.
    u64 ticks;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ticks));
    return ticks;
#else
    return wall_clock64();
#endif
}

// In two parts, so that the longest time-out does not overflow.
__device__ static u64 ticks(u64 nanoseconds) {
    const u64 million = 1000000;
    return nanoseconds / million * CLOCK_KILOHERTZ + nanoseconds % million * CLOCK_KILOHERTZ / million;
}

extern "C" __global__ void pagequilt_check(u64 at, u64 bytes, u64 wide, volatile unsigned* flag) {
    const unsigned word = wide;
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    const u64 threads = (u64)gridDim.x * blockDim.x;

    // The range is `head` bytes, then aligned 16-byte vectors up to `end`, then `tail` bytes.
    const u64 to_vector = (0 - at) % 16;
    const u64 head = to_vector < bytes ? to_vector : bytes;
    const u64 tail = (bytes - head) % 16;
    const u64 end = at + bytes - tail;

    unsigned wrong = 0;
    for (u64 cursor = at + head + 16 * thread; cursor < end; cursor += 16 * threads) {
        const uint4 found = *(const uint4*)cursor;
        wrong |= (found.x ^ word) | (found.y ^ word) | (found.z ^ word) | (found.w ^ word);
    }
    if (thread < head + tail) {
        const u64 byte = thread < head ? at + thread : end + thread - head;
        wrong |= *(const unsigned char*)byte ^ (word >> byte % 4 * 8 & 255);
    }
    if (wrong) *flag = 1;
}

extern "C" __global__ void pagequilt_delay(u64 nanoseconds, u64, u64, u64) {
    const u64 start = now(), limit = ticks(nanoseconds);
    while (now() - start < limit) {}
}

extern "C" __global__ void pagequilt_signal(
    unsigned* word, u64 wide, u64 nanoseconds, volatile unsigned* flag) {
    const unsigned from = wide;
    // Once one signal has given up, the rest get one try each, so that time-outs do not add up.
    const u64 start = now(), limit = *flag ? 0 : ticks(nanoseconds);
    __threadfence_system();
    for (;;) {
        // The clock is read before the word, so a kernel that was descheduled gets one more try.
        const bool late = now() - start >= limit;
        if (atomicCAS_system(word, from, 1 - from) == from) break;
        if (late) {
            *flag = 1;
            break;
        }
    }
    __threadfence_system();
}
