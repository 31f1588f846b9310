// The parts of a gated MLP that are not matrix products. Matrices are row-major, a row a token.

// Token ids arrive as floats, which hold them exactly.
extern "C" __global__ void embed(float *out, const float *tokens, const float *table, u64 count) {
    EACH(i, count) out[i] = table[(u64)tokens[i / WIDTH] * WIDTH + i % WIDTH];
}

extern "C" __global__ void gate(float *out, const float *gates, const float *values, u64 count) {
    EACH(i, count) out[i] = gates[i] / (1.0f + expf(-gates[i])) * values[i];
}

extern "C" __global__ void add(float *out, const float *left, const float *right, u64 count) {
    EACH(i, count) out[i] = left[i] + right[i];
}
