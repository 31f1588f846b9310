// Comes before every source that the examples compile.

typedef unsigned long long u64;

#define EACH(i, count)                                                 \
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; \
         i += (u64)gridDim.x * blockDim.x)
